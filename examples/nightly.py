"""A nightly job over thousands of partitions. A bug fails some of them, and after the fix only those run again.

python nightly.py      # It uses a temporary store, and makes up its sales figures.
"""

import asyncio
import tempfile
from datetime import UTC, datetime

import actorflow as af
from actorflow import workflow

SHOPS = 5000
loaded: list[int] = []  # An async step sees the globals of its process.
separators = ["."]


def read_sales(shop: int) -> str:
    """Stands in for a file or a query. A few shops write a decimal comma."""
    return f"{shop % 100}{',' if shop % 125 == 0 else '.'}50"


def parse_cents(text: str) -> int:
    for separator in separators:
        text = text.replace(separator, "")
    return int(text)


@af.remote
async def load(day: str, shop: int) -> int:
    loaded.append(shop)
    return parse_cents(read_sales(shop))


@workflow.define  # With cron="0 2 * * *", a node that is left running calls it every night.
async def nightly(due: datetime) -> dict[str, int]:
    slots = asyncio.Semaphore(50)

    async def one(shop: int) -> int:
        async with slots:
            return await load.remote(due.date().isoformat(), shop)

    outcomes = await asyncio.gather(*map(one, range(SHOPS)), return_exceptions=True)
    amounts = [outcome for outcome in outcomes if isinstance(outcome, int)]
    return {"cents": sum(amounts), "failed": SHOPS - len(amounts)}


async def main(storage: str) -> None:
    async with af.Node(storage=storage):
        run = await nightly.start(datetime.now(UTC))
        print(f"First run: {await run.result()}, after loading {len(loaded)} partitions")
        failure = next(step for step in await run.steps() if step.error)
        print(f"One error: {str(failure.error).splitlines()[-1]}")

        separators.append(",")  # The fix.
        loaded.clear()
        await run.resume(retry_failed=True)  # Or: actorflow workflow resume ID --retry-failed
        print(f"Resumed: {await run.result()}, after loading {len(loaded)} partitions")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
