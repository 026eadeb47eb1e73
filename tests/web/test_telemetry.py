import logging
import os

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from web_support import approval, fragile, instant, repeat, serving, settled, waits

import actorflow as af
from actorflow import telemetry, workflow

log = logging.getLogger("telemetry-test")


@pytest.fixture(autouse=True)
def quiet_afterwards():
    yield
    telemetry.disable()


@af.remote
async def current_span():
    return trace.get_current_span().get_span_context().span_id


@workflow.define
async def traced():
    before = await current_span.remote()
    await workflow.receive("go")
    return before, await repeat.remote(1), await instant(2)


async def test_one_trace_follows_a_request_through_steps_children_and_a_restart():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    telemetry.enable_tracing(provider)

    @af.remote
    def in_worker():
        return trace.get_current_span().get_span_context().span_id, af.get(af.remote(os.getpid).remote())

    async with af.Node(num_cpus=2):
        with provider.get_tracer("test").start_as_current_span("request") as request:
            run = await traced.options(metadata={"customer": 7}).start()
            seen_in_worker, _ = await in_worker.remote()
            await settled(await fragile.start("no luck"))
        await waits(run.id, "go")
    async with af.Node():
        await run.send("go")
        seen_in_step, *_ = await run.result()
        assert (await run.info()).metadata["customer"] == 7

    spans = exporter.get_finished_spans()
    by_id, by_name = {span.context.span_id: span for span in spans}, {span.name: span for span in spans}
    assert {span.context.trace_id for span in spans} == {request.context.trace_id}
    assert sorted((span.name, by_id[span.parent.span_id].name) for span in spans if span.parent) == [
        ("step break_down", "workflow fragile"),
        ("step current_span", "workflow traced"),
        ("step repeat", "workflow traced"),
        ("task getpid", "task in_worker"),
        ("task in_worker", "request"),
        ("workflow fragile", "request"),
        ("workflow instant", "workflow traced"),
        ("workflow traced", "request"),
        ("workflow traced", "request"),
    ]
    assert (by_id[seen_in_step].name, by_id[seen_in_worker].name) == ("step current_span", "task in_worker")
    retried = by_name["step repeat"]
    assert (retried.attributes["actorflow.attempts"], retried.attributes["actorflow.workflow_id"]) == (2, run.id)
    assert "the first try" in retried.events[0].attributes["exception.stacktrace"]
    assert {span.name for span in spans if not span.status.is_ok} == {"step break_down", "workflow fragile"}


async def test_calls_and_runs_are_counted():
    @af.remote
    class Echo:
        async def say(self, text):
            return text

    registry = CollectorRegistry()
    telemetry.enable_metrics(registry)
    telemetry.enable_metrics(registry)  # As when a test client starts an application again.
    async with af.Node():
        run = await approval.start()
        await run.send("answer", await Echo.remote().say.remote("yes"))
        await run.result()
        await settled(await fragile.start("no luck"))

    def count(metric, **labels):
        return registry.get_sample_value(f"actorflow_{metric}", labels)

    assert count("calls_started_total", name="repeat", kind="step") == 1
    assert count("call_retries_total", name="repeat", kind="step") == 1
    assert count("call_seconds_count", name="repeat", kind="step", outcome="ok") == 1
    assert count("call_seconds_count", name="break_down", kind="step", outcome="error") == 1
    assert count("call_seconds_count", name="Echo.say", kind="method", outcome="ok") == 1
    assert count("run_seconds_count", name="approval", status="SUCCESSFUL") == 1
    assert count("run_seconds_count", name="fragile", status="FAILED") == 1


@af.remote(mode="thread")
def noisy_step():
    log.warning("in the step")


@workflow.define
async def noisy():
    log.warning("at the start")
    await noisy_step.remote()
    await workflow.receive("go")
    log.warning("at the end")


async def test_log_records_name_their_run_once_and_are_kept_with_it(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(handler.format(record))
    handler.setFormatter(logging.Formatter("%(workflow_id)s %(step)s %(message)s"))
    handler.addFilter(telemetry.LogFilter())
    monkeypatch.setattr(log, "handlers", [handler, telemetry.RunLogHandler()])

    log.warning("outside")
    async with af.Node():
        run = await noisy.options(workflow_id="r1").start()
        await waits("r1", "go")
    async with serving() as client:
        await run.send("go")
        await run.result()
        page = await (await client.get("/admin/run?id=r1")).text()
    assert lines == ["- - outside", "r1 - at the start", "r1 noisy_step in the step", "r1 - at the end"]
    assert [page.count(text) for text in ("outside", "at the start", "in the step", "at the end")] == [0, 1, 1, 1]


def test_nothing_is_imported_for_a_program_that_does_not_ask(project):
    source = """
        import asyncio, sys
        import actorflow as af
        from actorflow import telemetry

        @af.remote
        async def one():
            return 1

        assert af.get(one.remote()) == 1
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    assert not {"opentelemetry", "prometheus_client", "aiohttp", "pydantic"} & set(project.run(source).stdout.split())
