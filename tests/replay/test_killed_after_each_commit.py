import json

SCRIPT = """
    import asyncio, json, os, random, signal
    import actorflow as af
    from actorflow import workflow
    from actorflow._store.driver import session, sqlite
    from actorflow.workflow._engine import cron_scheduler

    @af.remote
    async def draw():
        await asyncio.sleep(random.random() / 50)
        return workflow.current().step_key

    @workflow.define
    async def branches():
        seen = []

        def see(*what):
            seen.append(what)
            with open("seen", "a") as file:
                print(json.dumps(seen), file=file)

        async def branch(name):
            for _ in range(2):
                see(name, await draw.remote())

        await asyncio.gather(*map(branch, "abc"))
        racers = [draw.remote() for _ in range(3)]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        see("winner", racers.index(done.pop()))

    def die_once_the_log_has_grown(session, lengths=[]):
        if session.writes:
            lengths.append(session._connection.execute("SELECT count(*) FROM af_events").fetchone())
            if lengths[-1] > lengths[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with af.Node():
            await branches.options(workflow_id="run")()

    session.Session.tidy = die_once_the_log_has_grown
    while pid := os.fork():  # Forked, to pay once for the imports above.
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            raise SystemExit(code)
        print("killed", flush=True)
    asyncio.run(main())
"""


def test_each_branch_keeps_its_results_and_a_race_its_winner(project):
    assert project.run(SCRIPT).stdout.count("killed") >= 3
    *earlier, final = map(json.loads, project.lines("seen"))
    assert all(seen == final[: len(seen)] for seen in earlier)
    assert sorted(name for name, _ in final) == [*"aabbcc", "winner"]
    assert len({key for _, key in final}) == 7
