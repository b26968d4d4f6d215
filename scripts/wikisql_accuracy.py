"""The share of WikiSQL's test questions for which a model writes exactly the right SQL.

    python scripts/wikisql_accuracy.py wikisql/test.jsonl HuggingFaceTB/SmolLM2-135M-Instruct run

Each line of the file is {"text": "table: ...\\ncolumns: ...\\nQ: ...\\nA: SELECT ..."}. The model
continues the text after "A:" greedily, and the first line that it writes must be the query.
"""

import json
import subprocess
from pathlib import Path

from commands import parser

MARKER = "\nA:"


def writes_query(generate: list[str], text: str) -> bool:
    """Reads the answer as it streams, and stops the model as soon as it goes wrong."""
    question, query = text.rsplit(MARKER, 1)
    prompt, expected = question + MARKER, query.strip().encode()
    # No token is shorter than a byte, so this leaves room for the query and for what follows it.
    command = [*generate, "--prompt", prompt, "--max-tokens", str(len(expected) + 8)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        if process.stdout.read(len(prompt.encode())) != prompt.encode():
            raise SystemExit(process.stderr.read().decode())
        answer = b""
        while expected.startswith(answer.strip()) and b"\n" not in answer.lstrip():
            if not (byte := process.stdout.read(1)):
                break
            answer += byte
        process.kill()
    return answer.strip() == expected


def main() -> None:
    options = parser(__doc__)
    options.add_argument("test_file", type=Path)
    options.add_argument("models", nargs="+", help="anything that --model takes")
    options.add_argument("--device", default="cpu")
    args = options.parse_args()

    lines = args.test_file.read_bytes().splitlines()
    texts = [json.loads(line)["text"] for line in lines if line.strip()]
    for model in args.models:
        generate = [args.anetrain, "generate", "--model", model, "--device", args.device]
        right = sum(writes_query([*generate, "--temperature", "0"], text) for text in texts)
        print(f"{model}: {right} of {len(texts)} exactly right", flush=True)


if __name__ == "__main__":
    main()
