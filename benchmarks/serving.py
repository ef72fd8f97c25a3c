"""`clinfer serve` over HTTP on the loopback address, with the clients on the same machine.

    python -m benchmarks.serving [streams] [turns] [embeddings] [--llama-server PATH] [--device DEVICE]

streams: SmolLM2-135M's total rate for one stream and for several, beside llama-server on Q4_0 weights of
that shape. Each stream reads 16 new tokens and writes 128, and the rate counts the whole wait.
turns: the wait for a first token after a history of 2,000 tokens, and for that of the next turn.
embeddings: all-MiniLM-L6-v2 over HTTP, beside the same calls in this process.
"""

import argparse
import asyncio
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from benchmarks import field_files, llama_cpp
from benchmarks.embed import NAME, sentences
from benchmarks.timing import print_header, print_row
from clinfer.engine.model import Model
from clinfer.files.hub import local_path
from clinfer.generation.tokenizer import Tokenizer
from clinfer.runtime.process import usable_cores
from clinfer.tasks.embedder import Embedder

PROMPT, TOKENS, HISTORY, CLIENTS = 16, 128, 2000, 32
PATIENCE = 900  # seconds, for a server to start
_rng = np.random.default_rng(0)


@contextmanager
def running(*command: object) -> Iterator[int]:
    """The server's port, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.time() + PATIENCE
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while server.poll() is None and time.time() < deadline:
                with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=PATIENCE):
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:]}")
            yield port
        finally:
            server.terminate()
            server.wait()


def clinfer(model: object, device: str, *flags: str):
    return running(sys.executable, "-m", "clinfer", "serve", model, "--device", device, *flags)


class Client:
    """One connection. It does little, since it shares the processors with the server."""

    def __init__(self, port: int) -> None:
        self._port, self.first_seconds = port, 0.0

    async def __aenter__(self) -> "Client":
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def post(self, path: str, content: dict) -> list[dict]:
        """The response, or its events."""
        body, reader, started = json.dumps(content).encode(), self._reader, time.perf_counter()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if length := head.partition(b"content-length:")[2]:
            body = await reader.readexactly(int(length.split()[0]))
            if not head.startswith(b"http/1.1 200"):
                raise RuntimeError(body.decode())
            return [json.loads(body)]
        chunks = []
        while size := int(await reader.readline(), 16):
            self.first_seconds = self.first_seconds if chunks else time.perf_counter() - started
            chunks.append((await reader.readexactly(size + 2))[:-2])
        await reader.readline()
        return [json.loads(line[6:]) for line in b"".join(chunks).split(b"\n") if line.startswith(b"data: {")]


async def total_rate(port: int, streams: int, is_llama: bool) -> float:
    async def one() -> None:
        asked = {"prompt": _rng.integers(100, 40000, PROMPT).tolist(), "max_tokens": TOKENS, "temperature": 0}
        asked |= {"stream": True, "stream_options": {"include_usage": True}}
        asked |= {"ignore_eos": True} if is_llama else {"logit_bias": {"0": -100, "2": -100}}
        async with Client(port) as client:
            last = (await client.post("/v1/completions", asked))[-1]
        if last.get("usage", {}).get("completion_tokens") != TOKENS:
            raise RuntimeError(f"a reply ended early: {last}")

    started = time.perf_counter()
    await asyncio.gather(*(one() for _ in range(streams)))
    return streams * TOKENS / (time.perf_counter() - started)


def streams(options: argparse.Namespace) -> None:
    counts, plain, packed = (
        (1, options.streams),
        *map(field_files.folder, ("smollm2-optimum", "smollm2-4bit")),
    )
    flags = (
        options.device,
        "--no-speculation",
    )  # replies to random tokens are easy to guess
    servers = {
        "fp32": clinfer(plain, *flags),
        "4 bits": clinfer(packed, *flags),
        "4 bits, --round-activations": clinfer(packed, *flags, "--round-activations"),
    }
    if options.llama_server:
        gguf = llama_cpp.seeded("135m", has_words=True)
        sizes = "--parallel", options.streams, "--ctx-size", 512 * options.streams
        threads = "--threads", usable_cores()
        servers["llama-server, Q4_0"] = running(options.llama_server, "-m", gguf, *sizes, *threads)
    rates = {name: [] for name in servers}
    with ExitStack() as stack:
        ports = {name: stack.enter_context(server) for name, server in servers.items()}
        for _ in range(options.turns + 1):  # they take turns, so that a slow spell hits all alike
            for name, port in ports.items():
                time.sleep(0.3)
                rates[name].append([asyncio.run(total_rate(port, n, "llama" in name)) for n in counts])
    print_header(["SmolLM2-135M", "1 stream, tokens/s", f"{options.streams} streams, tokens/s", "Ratio"])
    for name, found in rates.items():
        one, several = np.median(found[1:], axis=0)
        print_row([name, f"{one:.1f}", f"{several:.1f}", f"{several / one:.2f}"])


async def two_waits(port: int, history: str) -> tuple[int, float, float]:
    messages, waits = [{"role": "user", "content": history}], []
    async with Client(port) as client:
        for _ in range(2):
            asked = {"messages": messages, "max_tokens": 24, "stream": True}
            *chunks, last = await client.post(
                "/v1/chat/completions", asked | {"stream_options": {"include_usage": True}}
            )
            reply = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Why is that?"}]
            waits += [last["usage"]["prompt_tokens"], client.first_seconds]
    return waits[0], waits[1], waits[3]


def turns(options: argparse.Namespace) -> None:
    print_header(["SmolLM2-135M", "History, tokens", "First turn, ms", "Second turn, ms", "Ratio"])
    for name in ("smollm2-optimum", "smollm2-4bit"):
        tokenizer = Tokenizer((folder := field_files.folder(name)) / "tokenizer.json")
        texts = (" ".join(sentences(200, seed)) for seed in range(options.turns + 1))
        with clinfer(folder, options.device) as port:
            found = [
                asyncio.run(two_waits(port, tokenizer.decode(tokenizer.encode(x)[:HISTORY]))) for x in texts
            ]
        tokens, first, second = np.median(found[1:], axis=0)
        print_row(
            [name, f"{tokens:.0f}", f"{1000 * first:.0f}", f"{1000 * second:.0f}", f"{second / first:.3f}"]
        )


async def embed_all(port: int, texts: list[str], clients: int) -> list[float]:
    """Each text is a request. Returns their times."""
    waiting, times = iter(texts), []

    async def one() -> None:
        async with Client(port) as client:
            for text in waiting:
                started = time.perf_counter()
                await client.post("/v1/embeddings", {"input": text, "encoding_format": "base64"})
                times.append(time.perf_counter() - started)

    await asyncio.gather(*(one() for _ in range(clients)))
    return times


def seconds_of(call, *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def embeddings(options: argparse.Namespace) -> None:
    model, texts, found = local_path(f"hf:{NAME}"), sentences(options.texts, 0), []
    same = ["A request of ordinary length, such as a search index would send."] * 200
    with clinfer(model, options.device) as port, Model(model, options.device, background=False) as session:
        embedder = Embedder(session, model)
        for _ in range(options.turns + 1):
            own = statistics.median(seconds_of(embedder.embed, [text]) for text in same)
            served = statistics.median(asyncio.run(embed_all(port, same, 1)))
            batched = seconds_of(embedder.embed, texts)
            found.append([own, served, batched, seconds_of(asyncio.run, embed_all(port, texts, CLIENTS))])
    own, served, batched, together = np.median(found[1:], axis=0)
    print_header(["all-MiniLM-L6-v2", "In process", "Over HTTP", "Against it"])
    print_row(["One text, ms", f"{1000 * own:.2f}", f"{1000 * served:.2f}", f"{1000 * (served - own):+.2f}"])
    rates = (f"{len(texts) / seconds:.0f}" for seconds in (batched, together))
    print_row([f"Texts/s: batched, and from {CLIENTS} clients", *rates, f"{batched / together:.2f}"])


def main() -> None:
    parts = {part.__name__: part for part in (streams, turns, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"))
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=3, help="timed repeats, after one that is not")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
