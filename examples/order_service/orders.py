"""An order service on FastAPI that charges each order once, whatever is repeated, leaves or dies.

pip install fastapi uvicorn
cd examples/order_service
python payments.py &
uvicorn orders:app --workers 4

curl -X PUT localhost:8000/orders/17 --json '{"item": "tea", "cents": 450}'
curl localhost:8000/webhooks/shipping --json '{"event": "e1", "order": "17", "tracking": "3SABCD"}'
curl localhost:8000/orders/17/receipt
actorflow dashboard
"""

import logging
import os
from contextlib import asynccontextmanager
from datetime import timedelta

import aiohttp
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel, PositiveInt

import actorflow as af
from actorflow import telemetry, workflow

PAYMENTS = os.environ.get("PAYMENTS_URL", "http://127.0.0.1:8001")
log = logging.getLogger("orders")
log.setLevel(logging.INFO)
log.addHandler(telemetry.RunLogHandler())  # What steps log is shown with their run.


class Order(BaseModel):
    item: str
    cents: PositiveInt


class Shipment(BaseModel):
    event: str
    order: str
    tracking: str


async def ask_provider(path: str, body: dict) -> str:
    # A step that is interrupted runs again with the same key, so the provider does the work once.
    headers = {"Idempotency-Key": workflow.current().step_key}
    async with app.state.payments.post(path, json=body, headers=headers) as response:
        return (await response.json())["id"]


@af.remote(retry_exceptions=[aiohttp.ClientError, TimeoutError], max_retries=8, timeout=30)
async def charge(order_id: str, order: Order) -> str:
    log.info("charging %d cents", order.cents)
    return await ask_provider("/charges", {"order": order_id, "cents": order.cents})


@af.remote(retry_exceptions=True, max_retries=8, timeout=30)
async def refund(order_id: str, charge_id: str) -> str:
    return await ask_provider("/refunds", {"order": order_id, "charge": charge_id})


@workflow.define(name="checkout")
async def checkout(order_id: str, order: Order) -> dict:
    async with workflow.saga() as saga:
        charge_id = await charge.remote(order_id, order)
        saga.undo(refund, order_id, charge_id)
        tracking = await workflow.receive("shipped", timeout=timedelta(days=7))
    return {"item": order.item, "charge": charge_id, "tracking": tracking}


@asynccontextmanager
async def lifespan(app: FastAPI):
    # The node comes last, since it may take up runs at once, and their steps use the client.
    async with aiohttp.ClientSession(PAYMENTS, raise_for_status=True) as app.state.payments, af.Node():
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/orders/{order_id}", status_code=202)
async def place(order_id: str, order: Order):
    """One id is one run, so a double click orders once."""
    await checkout.options(workflow_id=f"order-{order_id}").start(order_id, order)
    return {"order": order_id}


@app.delete("/orders/{order_id}", status_code=202)
async def cancel(order_id: str):
    await workflow.handle(f"order-{order_id}").cancel()


@app.get("/orders/{order_id}/receipt")
async def receipt(order_id: str):
    """Waits a while for the order to ship. A client that leaves does not touch it."""
    run = workflow.handle(f"order-{order_id}")
    try:
        return await run.result(timeout=5)
    except af.exceptions.GetTimeoutError:
        return JSONResponse({"waiting_for": (await run.info()).waiting_for}, 202)


@app.post("/webhooks/shipping")
async def shipped(shipment: Shipment):
    """Kept if it comes before the order waits for it, and dropped if it came before."""
    run = workflow.handle(f"order-{shipment.order}")
    return {"new": await run.send("shipped", shipment.tracking, key=shipment.event)}


@app.exception_handler(af.exceptions.WorkflowError)
async def refuse(request, error):
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, workflow.WorkflowNotFoundError) else 409)
