"""The command line."""


def main() -> None:
    from actorflow._cli.app import app

    app(prog_name="actorflow")
