"""An agent loop with parallel tools, streamed output, and an approval that survives the death of its process.

python agent.py      # It uses a temporary store.

The model is a scripted stand-in, so no key or network is needed. To use a real one, replace `scripted_model`.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any, NamedTuple

import actorflow as af
from actorflow import workflow


class ToolCall(NamedTuple):
    name: str
    argument: Any


async def scripted_model(history: list[dict[str, Any]]) -> AsyncIterator[str | ToolCall]:
    """Gives text and calls piece by piece, as a model's streaming API does."""
    results = {turn["tool"]: turn["result"] for turn in history if "tool" in turn}
    if not results:
        text, calls = "I will look that up.", [ToolCall("find_order", 17), ToolCall("read_policy", "damage")]
    elif "refund" not in results:
        price = results["find_order"]["price"]
        text, calls = f"The policy allows a refund of {price}.", [ToolCall("refund", price)]
    else:
        text, calls = f"Your refund was {results['refund']}.", []
    for piece in [*(f"{word} " for word in text.split()), *calls]:
        await asyncio.sleep(0.01)
        yield piece


@af.remote(retry_exceptions=True, timeout=60)
async def ask_model(history: list[dict[str, Any]]) -> tuple[str, list[ToolCall]]:
    text, calls = "", []
    async for piece in scripted_model(history):
        if isinstance(piece, ToolCall):
            calls.append(piece)
        else:
            text += piece
            await workflow.emit("output", piece)
    return text.strip(), calls


@af.remote
async def find_order(number: int) -> dict[str, Any]:
    print(f"  [tool] find_order({number})", flush=True)
    return {"item": "teapot", "price": 30}


@af.remote
async def read_policy(subject: str) -> str:
    print(f"  [tool] read_policy({subject!r})", flush=True)
    return "Damaged goods are refunded in full."


@af.remote
async def refund(amount: int) -> str:
    # A payment service would be given workflow.current().step_key, so that a retry cannot pay twice.
    print(f"  [tool] refund({amount})", flush=True)
    return "paid"


TOOLS = {"find_order": find_order, "read_policy": read_policy, "refund": refund}


async def use_tool(call: ToolCall) -> dict[str, Any]:
    if call.name == "refund":
        await workflow.publish("needs approval", f"refund({call.argument})")
        if not await workflow.receive("approval", timeout=timedelta(days=7)):
            return {"tool": call.name, "result": "declined"}
    return {"tool": call.name, "result": await TOOLS[call.name].remote(call.argument)}


@workflow.define
async def agent(question: str) -> str:
    history: list[dict[str, Any]] = [{"user": question}]
    while True:
        text, calls = await ask_model.remote(history)
        await workflow.emit("output", "\n")
        if not calls:
            return text
        history += [{"model": text}, *await asyncio.gather(*map(use_tool, calls))]


async def show_output(run: workflow.Run[str]) -> None:
    line, attempt = "", 1
    async for item in run.stream("output"):
        if item.value == "\n":
            print(f"Agent: {line.strip()}", flush=True)
            line, attempt = "", 1
        else:  # If the model's step is tried again, what it had said is void.
            line, attempt = (line if item.attempt == attempt else "") + item.value, item.attempt


async def first_process() -> None:
    async with af.Node():
        run = await agent.options(workflow_id="chat-1").start("My teapot, order 17, came broken.")
        print(f"Waiting for a person to approve {await run.get('needs approval')}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


async def second_process() -> None:
    async with af.Node():
        run = workflow.handle("chat-1")
        await run.send("approval", True)
        await show_output(run)  # From its start, as for a browser that has reconnected.
        print(f"Result: {await run.result()}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run({"first": first_process, "second": second_process}[sys.argv[1]]())
    else:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"ACTORFLOW_STORAGE": folder}
            first = subprocess.run([sys.executable, __file__, "first"], env=environment, check=False)
            print(f"The process died with exit code {first.returncode}. Starting another, and approving.", flush=True)
            subprocess.run([sys.executable, __file__, "second"], env=environment, check=True)
