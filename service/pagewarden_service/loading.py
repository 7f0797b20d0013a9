"""Gets the model ready. The download, the tokenizer and the worker's start all overlap."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from pagewarden_engine.api import Engine, Policy, Tokens, WorkerConfig
from pagewarden_service.intake.served_model import ServedModel, configure_worker, open_model
from pagewarden_service.settings import Settings
from pagewarden_service.telemetry.logs import progress_logger

_T = TypeVar("_T")


async def load(
    settings: Settings, on_availability: Callable[[], None]
) -> tuple[ServedModel, Engine]:
    """Raises StartupError."""
    loop = asyncio.get_running_loop()
    config: asyncio.Future[WorkerConfig] = loop.create_future()
    tokens: asyncio.Future[Tokens] = loop.create_future()
    starting = asyncio.create_task(
        Engine.start(
            config, tokens, settings.fill(Policy), progress_logger("loading"), on_availability
        )
    )
    try:
        chosen = await _in_daemon_thread(
            lambda: configure_worker(settings, progress_logger("downloading"))
        )
        config.set_result(chosen)
        model = await _in_daemon_thread(lambda: open_model(chosen, settings.tool_format))
        tokens.set_result(model.tokens)
        return model, await starting
    finally:
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)


async def _in_daemon_thread(work: Callable[[], _T]) -> _T:
    """Unlike asyncio.to_thread, lets the process exit in the middle of a download."""
    future: Future[_T] = Future()

    def run_work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run_work, daemon=True).start()
    return await asyncio.wrap_future(future)
