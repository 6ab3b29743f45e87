"""Generation after a long prompt, through HTTP, with the KV cache in 16 bits and in 8. The rest is as in `serve`."""

import os
import statistics

from benchmarks import contenders, servers
from benchmarks.report import Table, log
from benchmarks.suites import serve

DEPTH = 4096
CACHES = {"float16": [], "int8": ["--int8-cache"]}


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table, prompt = Table(f"Tokens a second after {DEPTH}"), serve.random_prompt(DEPTH)

    def add(name: str, contender: str, cache: str, speed: float) -> None:
        table.rows.append({"workload": name, "contender": contender, "cache": cache, "tokens/s": speed})

    for name in workload_names:
        for contender in names:
            precision = contenders.options_of(contender).get("precision", "exact")
            for cache, flags in CACHES.items():
                log(f"{name}: {contender} with a cache in {cache}")
                file = servers.converted_file(serve.MODELS[name], precision, *flags)
                with servers.served(file, "--context", str(2 * DEPTH)) as (client, _):
                    turns = [serve.arrivals(client, prompt) for _ in range(rounds)]
                add(name, contender, cache, statistics.median((len(x) - 1) / (x[-1] - x[0]) for x in turns))
            if "FXLOWER_LLAMA_CPP" in os.environ and (kind := serve.RIVALS.get(precision)):
                runs = serve.rival_runs(f"{name}-{kind}.gguf", DEPTH, serve.NEW_TOKENS, "1")
                add(name, f"llama.cpp {kind}", "float16", max(each["speed_tg"] for each in runs))
    return [table]
