"""Serves a model with vLLM: a prefill server, a decode server, and a proxy that sends each request through both.

    python examples/python/serve_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct
    curl localhost:8000/v1/completions --json '{"prompt": "The capital of France is"}'

Other options go to both servers. Kill either server, and it is started again while the other goes on.
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import signal
import sys
from typing import Any

import aiohttp
import torch
from aiohttp import web

HOST = "127.0.0.1"


class Server:
    def __init__(self, role: str, port: int, gpus: str, arguments: list[str]) -> None:
        self.role, self.url, self.gpus = role, f"http://{HOST}:{port}", gpus
        connector = {
            "kv_connector": "TuttiConnector",
            "kv_connector_module_path": "tutti.vllm",
            "kv_role": role,
            "kv_load_failure_policy": "recompute",
        }
        self.command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
        self.command += ["--host", HOST, "--port", str(port), "--kv-transfer-config", json.dumps(connector)]
        self.has_served = asyncio.Event()

    async def keep_running(self, session: aiohttp.ClientSession) -> None:
        """Starts the server again whenever it ends, unless it ended before it could serve."""
        while True:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": self.gpus}
            process = await asyncio.create_subprocess_exec(*self.command, env=environment, start_new_session=True)
            try:
                while not await self.is_healthy(session):
                    if process.returncode is not None:
                        raise RuntimeError(f"the {self.role} did not start")
                    await asyncio.sleep(0.5)
                print(f"The {self.role} serves at {self.url}, as process {process.pid}.", flush=True)
                self.has_served.set()
                await process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its engine and its workers go too.

    async def is_healthy(self, session: aiohttp.ClientSession) -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(f"{self.url}/health") as response:
                return response.ok
        return False


def proxy(session: aiohttp.ClientSession, prefill: Server, decode: Server) -> web.Application:
    async def ticket(path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        """Has the prompt computed. If that fails, there is no ticket, and the decode server computes it."""
        dropped = "stream", "stream_options", "min_tokens", "max_completion_tokens", "n"
        body = {key: value for key, value in body.items() if key not in dropped}
        body |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post(prefill.url + path, json=body, headers=headers) as response:
                return (await response.json()).get("kv_transfer_params")

    async def complete(request: web.Request) -> web.StreamResponse:
        try:
            body = dict(await request.json())
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the body is not a JSON object") from None
        headers = {key: value for key, value in request.headers.items() if key.lower() == "authorization"}
        body["kv_transfer_params"] = await ticket(request.path, body, headers)
        try:
            async with session.post(decode.url + request.path, json=body, headers=headers) as answer:
                response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                return response
        except aiohttp.ClientConnectorError:
            raise web.HTTPServiceUnavailable(text="the decode server is starting") from None

    application = web.Application(client_max_size=1 << 28)
    application.add_routes(web.post(path, complete) for path in ("/v1/completions", "/v1/chat/completions"))
    return application


async def main() -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = visible if visible[0] else [str(index) for index in range(torch.cuda.device_count())] or [""]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000, help="the proxy's; the servers take the next two")
    parser.add_argument("--prefill-gpus", default=gpus[0], help="as in CUDA_VISIBLE_DEVICES")
    parser.add_argument("--decode-gpus", default=gpus[-1])
    options, more = parser.parse_known_args()
    if options.prefill_gpus == options.decode_gpus:
        more = ["--gpu-memory-utilization", "0.4", *more]
    os.environ.setdefault("TUTTI_SECRET", secrets.token_hex())
    prefill = Server("kv_producer", options.port + 1, options.prefill_gpus, [options.model, *more])
    decode = Server("kv_consumer", options.port + 2, options.decode_gpus, [options.model, *more])

    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    unlimited = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
    async with unlimited as session, asyncio.TaskGroup() as tasks:

        async def start() -> None:
            for server in prefill, decode:  # In turn, because each measures the free memory of its GPU.
                running.append(tasks.create_task(server.keep_running(session)))
                await server.has_served.wait()
            await web.TCPSite(runner, HOST, options.port).start()
            print(f"The proxy serves at http://{HOST}:{options.port}.", flush=True)

        await (runner := web.AppRunner(proxy(session, prefill, decode), handler_cancellation=True)).setup()
        running = [tasks.create_task(start())]
        await stop.wait()
        for task in running:
            task.cancel()
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
