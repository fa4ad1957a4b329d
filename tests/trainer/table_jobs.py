"""Table jobs whose ranks are forked from the test, which saves each the import of torch."""

import csv
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile

import torch
from allstep._trainer import main
from allstep._trainer.tables import arrays, suggest  # noqa: F401 (the ranks inherit these)
from support.programs import SOURCE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from trainer.jobs import Job

# A forked process has none of its parent's threads.
torch.set_num_threads(1)
os.environ["TOKENIZERS_PARALLELISM"] = "false"

WORDS = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]


def _rank(words, variables, out, err):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    sys.argv = ["allstep-train", *map(str, words)]
    os._exit(main.run())


def run_forked(*words, ranks=1, expect=0):
    """Runs allstep-train's command line on real processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    meeting |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
    with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
        processes = [
            multiprocessing.get_context("fork").Process(
                target=_rank, args=(words, {**meeting, "RANK": it, "LOCAL_RANK": it}, out, err)
            )
            for it in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(1800 if os.environ.get("ALLSTEP_FULL_SIZE") else 120)
        finally:
            for process in processes:
                process.kill()
        out.seek(0)
        err.seek(0)
        result = subprocess.CompletedProcess(words, processes[0].exitcode, out.read(), err.read())
    assert expect is None or [it.exitcode for it in processes] == [expect] * ranks, result.stderr
    return result


class TableJob(Job):
    def __init__(self, folder, keys, name="job"):
        usual = {"data.format": "table", "data.path": "data.csv", "output.dir": f"{name}-out"}
        super().__init__(folder, {**usual, "train.dtype": "float64", **keys}, name)

    def run(self, command, *arguments, ranks=1, expect=0):
        flags = self.words(command, ranks, arguments)[5:]
        return run_forked("--command", command, self.config, *flags, ranks=ranks, expect=expect)


def make_data(name, folder):
    """Puts the data of an example config into the folder."""
    runpy.run_path(SOURCE / "configs/make_data.py")[name](folder)


def write_csv(file, rows, **dialect):
    with open(file, "w", newline="", encoding="utf-8") as text:
        writer = csv.DictWriter(text, [*rows[0]], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return file


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def save_tokenizer(file, like_bert):
    """The ids are the places in SPECIAL + WORDS."""
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(SPECIAL)
    if like_bert:
        ends = [("[CLS]", 2), ("[SEP]", 3)]
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, ends)
    tokenizer.save(str(file))


def ids_of(text):
    return [(SPECIAL + WORDS).index(word) for word in text.split()]
