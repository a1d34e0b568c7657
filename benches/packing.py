"""Times --micro-batch-tokens against FSDP2's padded batches, on conversations of mixed lengths.

`finetune` reads the conversations, and the peer the rows that transformers makes of them. The peer
pads each micro-batch to its own longest row. It also runs one sample at a time, which needs no
padding. Flags that this script does not know go to every side.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean, median

from chats import INSTRUCT, conversations, labelled, save_padded
from jobs import COMMON, OURS, PEER, Run, run, spread
from transformers import AutoTokenizer

RANKS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rows", type=int, default=8, help="a rank's samples in a step")
    parser.add_argument("--words", type=int, default=60, help="the median of a conversation")
    parser.add_argument("--tokens", type=int, default=2048, help="of a packed micro-batch")
    args, passed_on = parser.parse_known_args()
    batch = RANKS * args.rows
    chats = conversations(batch * args.steps, args.words)
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    rows = [labelled(tokenizer, chat) for chat in chats]
    lengths = [len(ids) for ids, _ in rows[batch:]]
    steps = [lengths[start : start + batch] for start in range(0, len(lengths), batch)]
    padded = sum(args.rows * max(step[rank::RANKS]) for step in steps for rank in range(RANKS))

    with tempfile.TemporaryDirectory() as folder:
        lines, table = Path(folder, "chats.jsonl"), Path(folder, "rows.safetensors")
        lines.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        save_padded(rows, table)
        ours, peer = [*OURS, f"--data={lines}"], [*PEER, f"--data={table}"]
        sides = {
            "candle-fsdp, packed": [*ours, f"--micro-batch-tokens={args.tokens}"],
            "FSDP2, padded": [*peer, f"--micro-batch-size={args.rows}"],
            "FSDP2, one at a time": peer,
        }
        flags = [f"--model={INSTRUCT}", *COMMON, f"--batch-size={batch}", f"--steps={args.steps}"]
        rounds = [
            [run([*side, *flags, *passed_on], average=mean) for side in sides.values()]
            for _ in range(args.rounds)
        ]
    print(
        f"{len(lengths)} timed samples of {min(lengths)} to {max(lengths)} tokens, with a median "
        f"of {median(lengths):.0f}; {1 - sum(lengths) / padded:.0%} of a padded batch is padding"
    )
    runs = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    for name, own in runs.items():
        result, speeds = Run.median(own), [sum(lengths) / len(steps) / one.seconds for one in own]
        print(
            f"{name:21} {spread(speeds, '.0f', ' tokens/s')}  {result.gibibytes:5.2f} GiB  "
            f"loss {result.loss:.5f}  gradient norm {result.grad_norm:.5f}"
        )
    packed = Run.median(runs.pop("candle-fsdp, packed"))
    for name, own in runs.items():
        packed.check_against(Run.median(own), in_bf16=any("bf16" in flag for flag in passed_on))
        print(f"{Run.median(own).seconds / packed.seconds:.2f} times the speed of {name}")


if __name__ == "__main__":
    main()
