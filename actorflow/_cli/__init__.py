"""The command line."""


def main() -> None:
    import gc

    from actorflow._cli.app import app

    # Most commands spend their short life importing, which makes no garbage.
    gc.set_threshold(50_000)
    try:
        app(prog_name="actorflow")
    finally:
        gc.freeze()  # Saves the last collection, at exit.
