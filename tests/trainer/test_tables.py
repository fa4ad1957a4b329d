"""Tables of features and of images, against plain torch, and as people save them."""

import contextlib
import fcntl
import json
import os
import signal
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from allstep._trainer.tables import arrays, cache
from allstep._trainer.tables.files import _split_by_name
from allstep._trainer.tables.formats import open_reader
from PIL import Image
from safetensors.torch import save_file
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.programs import ALLSTEP, SOURCE, run
from threadpoolctl import threadpool_limits
from trainer.jobs import largest_difference, read_csv
from trainer.table_jobs import TableJob, make_data, run_forked, write_csv, write_jsonl

CITIES = ["Köln, DE", "Paris", "Rome"]
KINDS = ["=SUM(1)", 'it\'s "so"; --']
ODD_NAME = 'size"; DROP TABLE t; --'
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "data.shuffle": False, "train.batch_size": 8}


def make_rows(count=23, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "weight": None if number % 7 == 3 else round(random.normal(1000, 900), 2),
            ODD_NAME: int(random.integers(9)),
            "city": None if number % 9 == 4 else CITIES[number % 3],
            "born": f"20{10 + number % 9}-0{1 + number % 7}-1{number % 10}",
            "kind": KINDS[int(random.integers(2))],
        }
        for number in range(count)
    ]


def features_of(rows, training):
    """The documented inputs: the columns by name, each scaled or one-hot, and then its gaps."""

    def scaled(read):
        known = [read(row) for row in training if read(row) is not None]
        mean = np.mean(known)
        return [((mean if read(row) is None else read(row)) - mean) / np.std(known) for row in rows]

    columns = [
        scaled(lambda row: date.fromisoformat(row["born"]).toordinal()),
        *([row["city"] == city for row in rows] for city in [*CITIES, None]),
        scaled(lambda row: row[ODD_NAME]),
        scaled(lambda row: row["weight"]),
        [row["weight"] is None for row in rows],
    ]
    return torch.tensor(np.array(columns, float).T)


def train_linear(folder, inputs, targets, outputs, loss):
    torch.manual_seed(0)
    model = torch.nn.Linear(inputs.shape[1], outputs).double()
    save_file({f"layers.0.{k}": v for k, v in model.state_dict().items()}, folder / "start")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, wanted in zip(inputs.split(8), targets.split(8), strict=True):
        optimizer.zero_grad()
        loss(model(batch), wanted).backward()
        optimizer.step()
    return model.requires_grad_(False)


def linear_job(folder, keys=None, name="job"):
    return TableJob(folder, {**SGD, "model.hidden": [], "data.label": "kind", **(keys or {})}, name)


@pytest.mark.parametrize("ranks", [1, 3])
def test_features_train_and_predict_as_in_plain_torch(tmp_path, ranks):
    rows = make_rows()
    write_csv(tmp_path / "data.csv", [{"id": f"n{at}", **row} for at, row in enumerate(rows)])
    labels = torch.tensor([KINDS.index(row["kind"]) for row in rows])
    loss = torch.nn.functional.cross_entropy
    model = train_linear(tmp_path, features_of(rows, rows), labels, 2, loss)
    job = linear_job(tmp_path, {"model.init": "start", "data.ignore": ["ID"]})
    job.train(ranks=ranks)
    expected = {f"layers.0.{name}": it for name, it in model.state_dict().items()}
    assert largest_difference(job.weights(), expected) < 1e-9
    assert not (job.out / "unpacked").exists()

    # Another format and order of columns, a new category, a new gap, and no training data.
    (tmp_path / "data.csv").unlink()
    new = make_rows(7, seed=1)
    new[2]["city"], new[5][ODD_NAME] = "Oslo", None
    names = [*new[0]][3::-1]
    write_jsonl(tmp_path / "new.jsonl", [{it.upper(): row[it] for it in names} for row in new])
    said = job.run("predict", "--input", tmp_path / "new.jsonl", ranks=ranks).stderr
    assert 'new.jsonl, line 3, column "CITY": "Oslo" is in no training row' in said
    probabilities, classes = model(features_of(new, rows)).softmax(1).max(1)
    predicted = read_csv(job.out / "predictions.csv")
    assert [row["class"] for row in predicted] == [["'" + KINDS[0], KINDS[1]][it] for it in classes]
    assert [float(row["probability"]) for row in predicted] == pytest.approx(probabilities.tolist())


def test_values_are_learnt_from_the_training_rows_and_predicted_in_their_units(tmp_path):
    rows = [row | {"kind": 5e5 + 1e4 * at} for at, row in enumerate(make_rows(30))]
    write_csv(tmp_path / "data.csv", rows)
    keys = {"data.target": "value", "data.validation": 0.2}
    # The scale of the labels tells which rows were held out: each of these has a bit of its own.
    write_csv(tmp_path / "bits.csv", [row | {"kind": 2**at} for at, row in enumerate(rows)])
    probe = linear_job(tmp_path, {**keys, "data.path": "bits.csv"}, "probe")
    probe.train()
    bits = round(json.loads((probe.out / "model.json").read_text())["label_mean"] * 24)
    training = [row for at, row in enumerate(rows) if bits >> at & 1]
    held_out = [row for row in rows if row not in training]
    assert len(held_out) == 6

    values = torch.tensor([[row["kind"]] for row in training], dtype=torch.float64)
    mean, std = values.mean(), values.std(correction=0)
    inputs, loss = features_of(training, training), torch.nn.functional.mse_loss
    model = train_linear(tmp_path, inputs, (values - mean) / std, 1, loss)
    expected = (model(features_of(held_out, training)) * std + mean).flatten().numpy()
    job = linear_job(tmp_path, {**keys, "model.init": "start"})
    job.train(ranks=3)
    error = np.abs(expected - [row["kind"] for row in held_out]).mean()
    assert job.records("eval")[-1]["mae"] == pytest.approx(error, rel=1e-9)
    job.run("predict", ranks=2)
    predicted = [float(row["value"]) for row in read_csv(job.out / "predictions.csv")]
    assert predicted == pytest.approx(expected, rel=1e-9)
    assert "may be the job's data" in job.refusal("predict", "--output", tmp_path / "bits.csv")


def as_spreadsheet(file, rows):
    """Semicolons, decimal commas, a byte order mark, a title, empty rows and three line ends."""
    rows = [
        {
            f"{name.upper()} ": str(it).replace(".", ",") if it is not None else it
            for name, it in row.items()
        }
        for row in rows
    ]
    header, *lines = write_csv(file, rows, delimiter=";").read_text().splitlines()
    top = f"\ufeffEach kind, by city\r\nKinds of 2024;;;;\r\n;;;;\r\n\r\n{header}\r\n"
    body = f"{lines[0]}\r   \n;;;;\r\n" + "\r\n".join(lines[1:])
    file.write_bytes(f"{top}{body}\r\n;;\r\n\r\n".encode())


def as_shards(file, rows):
    write_jsonl(
        file.with_name("part-1.jsonl"),
        [{k: v for k, v in row.items() if v is not None} for row in rows[:5]],
    )
    write_csv(
        file.with_name("part-2.tsv"),
        [dict(reversed(row.items())) for row in rows[5:]],
        delimiter="\t",
    )


def as_parquet(file, rows):
    typed = [row | {"born": date.fromisoformat(row["born"])} for row in rows]
    pq.write_table(pa.Table.from_pylist(typed), file, row_group_size=10)


def as_pandas_writes_it(file, rows):
    write_csv(
        file,
        [
            {"": at, **row, ODD_NAME: float(row[ODD_NAME]), "weight": row["weight"] or "NaN"}
            for at, row in enumerate(rows)
        ],
    )


def test_files_as_they_are_saved_give_the_same_weights(tmp_path):
    write_csv(tmp_path / "data.csv", make_rows())
    clean = linear_job(tmp_path, {"data.validation": 0.2})
    clean.train()
    (tmp_path / "copy [2]").mkdir()
    for name, write, warning in (
        ("sheet.CSV", as_spreadsheet, "leaving out 1 row with only empty cells"),
        ("part-*", as_shards, ""),
        ("t[1].parquet", as_parquet, ""),
        ("pandas.csv", as_pandas_writes_it, "leaving out column 1, which has no name"),
    ):
        write(tmp_path / "copy [2]" / name, make_rows())
        keys = {"data.validation": 0.2, "data.path": f"copy [2]/{name}"}
        job = linear_job(tmp_path, keys, write.__name__)
        assert warning in job.train().stderr
        assert job.model_bytes() == clean.model_bytes(), name


FAULTS = [
    (
        "a.csv",
        'x,n,kind\n1,"two\nlines",p\n\n2,b,q\nten,b,p\n',
        {},
        'a.csv, line 6, column "x": "ten" is not a number',
    ),
    (
        "a.csv",
        'x,n,kind\n1,"two\nlines",p\n\n2,q\n3,b,p\n',
        {},
        'a.csv, line 5: the row "2,q" has 2 cells',
    ),
    (
        "a.csv",
        "Title\nx,kind\n1,5,p\n2,q\n3,p\n",
        {},
        'line 3: the row "1,5,p" has 3 cells, but the header on line 2',
    ),
    ("a.csv", 'x,kind\n1,p\n2,"q\n3,p\n', {}, "line 3: the row"),
    (
        "a.csv",
        'x,kind\n"1,234",p\n2,q\n',
        {},
        'line 2, column "x": "1,234" may have a decimal comma',
    ),
    (
        "a.csv",
        "x;kind\n1,5;p\n1.234;q\n",
        {},
        'line 2, column "x": "1,5" has a comma, but "1.234" in',
    ),
    ("a.csv", "x;kind\n1,5;p\n1.5;q\n", {"data.decimal": ","}, 'line 3, column "x": "1.5" is not'),
    (
        "a.csv",
        "x;kind\n987;p\n1.234;q\n",
        {},
        'line 3, column "x": "1.234" may have a decimal point',
    ),
    ("a.csv", "x,kind\n1,p\ninf,q\n", {}, '"inf" is not a number'),
    ("a.csv", "x,kind\n1,p\n2,q\n3,\n", {}, 'line 4, column "kind": an empty cell is no label'),
    ("a.csv", "x,kind\n1,0\n2,1\n3,one\n", {}, 'line 4, column "kind": "one" is not a number'),
    ("a.csv", "x,kind\n1,0.5\n2,1\n", {}, 'Set data.target = "value"'),
    ("a.csv", "x,kind\n1,p\n2,p\n", {}, 'only the class "p"'),
    ("a.csv", "x,kinds\n1,p\n2,q\n", {}, 'no column "kind", which data.label names'),
    ("a.csv", "x,X,kind\n1,1,p\n2,2,q\n", {}, "columns 1 and 2 of the header are both named"),
    ("a.csv", "x,kind\n1,p\n2,q\n", {"data.ignore": ["y"]}, 'data.ignore names "y"'),
    (
        "a.csv",
        "x,kind\n" + "".join(f"n{n},{n % 2}\n" for n in range(30)),
        {},
        "identifiers or free text",
    ),
    (
        "a.csv",
        "x,kind\n" + "".join(f"{n % 30} kg,{n % 2}\n" for n in range(90)),
        {},
        "without units",
    ),
    ("a.csv", "x,kind\n1,p\n2,\udce9\n", {}, "a.csv, line 3 is not UTF-8"),
    ("a.csv", "x,kind\n", {}, "a.csv has no rows"),
    ("a.csv", "", {}, "a.csv is empty"),
    (
        "a.jsonl",
        '{"x": 1, "kind": "p"}\n\n{"x": 2, "kind"\n',
        {},
        "a.jsonl, line 3 is not one JSON object",
    ),
    (
        "a.jsonl",
        '{"x": 1, "X": 2, "kind": "p"}\n',
        {},
        "line 1 has two keys that differ only in case",
    ),
    (
        "a.jsonl",
        '{"x": [1], "kind": "p"}\n',
        {},
        'column "x", which is a feature unless data.ignore',
    ),
    ("a.parquet", "x,kind\n", {}, "cannot convert"),
    (
        "a.jsonl",
        '{"x": "a"}\n',
        {"data.format": "text", "model.name": "gpt"},
        'Set data.format = "table"',
    ),
    (
        "a.tsv",
        'x\tkind\n"open\tp\nin\tq\n6 ft 2"\tq\nb\tp\n',
        {},
        'line 2, column "x": a quotation',
    ),
    ("a.csv", "x,kind\n1,p\n2,NA\n3,q\n4,p\n", {}, '"NA", which usually marks a missing label'),
]


@pytest.mark.parametrize(("name", "content", "keys", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(tmp_path, name, content, keys, message):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    assert message in linear_job(tmp_path, {"data.path": name, **keys}).refusal("check")


def test_thousands_are_read_once_the_decimal_mark_is_given(tmp_path):
    (tmp_path / "data.csv").write_text("x;kind\n1.234,5;p\n2 000;q\n0,5;p\n")
    said = linear_job(tmp_path, {"data.decimal": ","}).run("check").stdout
    assert f"feature: mean {(1234.5 + 2000 + 0.5) / 3:.6g}," in said
    # A JSON number has a point, whatever the job's CSV files have.
    write_jsonl(tmp_path / "a.jsonl", [{"x": 1.234, "kind": "p"}, {"x": 2.345, "kind": "q"}])
    job = linear_job(tmp_path, {"data.decimal": ",", "data.path": "a.jsonl"})
    assert "feature: mean 1.7895," in job.run("check").stdout


def test_commas_in_the_names_do_not_hide_the_semicolons(tmp_path):
    (tmp_path / "data.csv").write_text("cost, EUR;size, cm;kind\n1,5;2,5;p\n2,5;3,5;q\n")
    assert "feature: mean 3, standard deviation 0.5" in linear_job(tmp_path).run("check").stdout


def test_doubtful_categories_draw_a_warning(tmp_path):
    (tmp_path / "data.csv").write_text("day,city,kind\n1/2/2024,Rome,p\n3/4/2024,ROME,q\n")
    said = linear_job(tmp_path).run("check").stderr
    assert 'column "day" has 2 different values' in said and "dates as 2024-01-31" in said
    assert 'column "city" has "ROME", "Rome" as different categories' in said


def test_a_rank_does_not_wait_for_ever_for_a_frozen_converter(tmp_path, monkeypatch):
    write_csv(tmp_path / "data.csv", make_rows())
    job = linear_job(tmp_path)
    assert "does not exist" in job.refusal("train", f"model.init={tmp_path / 'absent'}")
    monkeypatch.setattr(cache, "_PATIENCE_SECONDS", 0.2)
    with open(*job.out.glob("unpacked/*.lock*")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "has been frozen for" in job.refusal("train")


@pytest.mark.parametrize("name", ["training_data_{}", "blood_test_{}", "{}Set", "{}_of_dev"])
def test_the_word_in_which_names_differ_tells_their_split(tmp_path, name):
    files = {split: [tmp_path / f"{name.format(split)}.csv"] for split in ("train", "test")}
    assert _split_by_name(tmp_path, files["train"] + files["test"], []) == files


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_folder_of_a_sweep_is_no_column(tmp_path, suffix):
    rows = [{"x": 1, "kind": "p"}, {"x": 4, "kind": "q"}]
    write_csv(tmp_path / "a.csv", rows)
    write_jsonl(tmp_path / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "x=7").mkdir()
    reader = open_reader(tmp_path / f"a.{suffix}", tmp_path / "x=7", ["kind"])
    (batch,) = reader.batches(10)
    assert [column.to_pylist() for column in batch.columns] == [["1", "4"], ["p", "q"]]


def test_splits_come_from_a_folder_or_from_keys(tmp_path):
    (tmp_path / "data").mkdir()
    for name, count in (("train-0", 12), ("train-1", 9), ("valid", 5), ("test", 4), ("notes", 1)):
        write_csv(tmp_path / f"data/{name}.csv", make_rows(count))
    sizes = "21 training samples, 5 for validation, 4 for testing"
    result = linear_job(tmp_path, {"data.path": "data"}).run("check")
    assert sizes in result.stdout and "notes.csv" in result.stderr
    keys = {"data.path": "data/t*.csv", "data.validation_path": "data/valid.csv"}
    job = linear_job(tmp_path, {**keys, "data.test_path": "data/test.csv"})
    assert sizes in job.run("check").stdout
    write_csv(tmp_path / "data/test.csv", [make_rows(1)[0] | {"kind": "new"}])
    assert 'line 2, column "kind": "new" is not among the classes' in job.refusal("check")


@contextlib.contextmanager
def after_each_write(action):
    """The forked ranks inherit the change."""
    write = arrays.write_arrays
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "write_arrays", lambda *it: (write(*it), action())[0])
        yield


def test_one_rank_converts_and_neither_a_kill_nor_a_change_leaves_stale_arrays(tmp_path):
    file = write_csv(tmp_path / "data.csv", make_rows())
    fresh = linear_job(tmp_path, name="fresh")
    with after_each_write(lambda: (tmp_path / f"converter-{os.getpid()}").touch()):
        fresh.train(ranks=3)
    assert len([*tmp_path.glob("converter-*")]) == 1

    job = linear_job(tmp_path)
    with after_each_write(lambda: os.kill(os.getpid(), signal.SIGKILL)):
        job.train(expect=-signal.SIGKILL)
    assert [*job.out.glob("unpacked/*.partial*/train.features")]
    # This start fails only after the conversion, which stays.
    assert "does not exist" in job.refusal("train", f"model.init={tmp_path / 'absent'}")
    with after_each_write(lambda: os.utime(file)):
        os.utime(file)
        assert "data.csv changed while it was being read" in job.refusal("train")
    job.train(ranks=3)
    assert job.model_bytes() == fresh.model_bytes()

    job.train("train.epochs=2")
    write_csv(file, make_rows(seed=1))
    assert "data.path holds" in job.refusal("train", "train.epochs=3")


def test_images_by_a_table_train_as_their_folders_do(tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for number in range(14):
        name = f"{'ab'[number // 7]}/{number:02}.png"
        (tmp_path / "pictures" / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(random.integers(0, 256, (9, 10, 3), "u1")).save(
            tmp_path / "pictures" / name
        )
        rows.append({"file": name, "kind": name[0], "size": 100.0 + number})
    keys = {**SGD, "model.name": "cnn", "data.crop": 8, "data.flip": True, "data.mean": "auto"}
    folders = TableJob(tmp_path, {**keys, "data.format": "images", "data.path": "pictures"}, "old")
    folders.train()

    table = write_csv(tmp_path / "data.csv", [*rows[:3], rows[0] | {"file": "gone.png"}, *rows[3:]])
    keys |= {"data.image": "file", "data.image_folder": "pictures", "data.label": "kind"}
    job = TableJob(tmp_path, keys)
    assert "gone.png" in job.refusal("train")
    job.train("data.skip_bad_files=true", ranks=3)
    assert largest_difference(job.weights(), folders.weights()) < 1e-9
    job.run("predict", "--input", table, "data.skip_bad_files=true")
    predicted = read_csv(job.out / "predictions.csv")
    assert [row["input"] for row in predicted] == [row["file"] for row in read_csv(table)]
    assert [at for at, row in enumerate(predicted) if row["class"] not in ("a", "b")] == [3]

    keys |= {"data.label": "size", "data.target": "value", "data.skip_bad_files": True}
    sizes = TableJob(tmp_path, {**keys, "optimizer.lr": 1e-3}, "sizes")
    sizes.train()
    sizes.run("predict", "--input", table)
    values = [
        float(row["value"]) for row in read_csv(sizes.out / "predictions.csv") if row["value"]
    ]
    figures = json.loads(sizes.run("eval", "--input", table).stdout)
    assert figures["mae"] == pytest.approx(np.abs(100 + np.arange(14) - values).mean())


def test_init_writes_a_job_that_check_describes(tmp_path):
    write_csv(
        tmp_path / "my data.csv",
        [{"Name": f"n{at}", **row} for at, row in enumerate(make_rows(40))],
    )
    run(ALLSTEP, "init", "--kind", "table", "my data.csv", cwd=tmp_path)
    assert 'path = "my data.csv"' in (tmp_path / "job.toml").read_text()
    lines = run_forked("--command", "check", tmp_path / "job.toml").stdout.splitlines()
    uses = [" ".join(line.split()) for line in lines if line.startswith("# ")]
    assert '# "Name" left out by data.ignore' in uses
    assert any(use.startswith('# "born" date feature: mean') for use in uses)
    assert any(use.startswith('# "kind" category label: 2 classes') for use in uses)
    assert "# The features make 8 inputs of the model." in uses


@pytest.mark.parametrize(
    ("row", "flags", "lines"),
    [
        (
            {"prompt": "a", "completion": "b"},
            [],
            ['prompt = "prompt"', 'completion = "completion"'],
        ),
        ({"label": "p{}", "review": "a b c d e f {}"}, [], ['text = "review"', "num_labels = 12"]),
        ({"body": "a b c d e f {}"}, [], ['text = "body"', "CausalLM"]),
        ({"file": "{}.JPG", "breed": "p{}"}, [], ['image = "file"', 'label = "breed"']),
        ({"cost": "{}.5", "x": "{}"}, ["--set", "data.label=cost"], ['target = "value"']),
    ],
)
def test_init_tells_the_kinds_of_table_apart(tmp_path, row, flags, lines):
    rows = [{name: text.format(at) for name, text in row.items()} for at in range(12)]
    table, config = write_jsonl(tmp_path / "t.jsonl", rows), tmp_path / "t.toml"
    run_forked("--command", "init", "--kind", "table", table, config, *flags)
    live = "\n".join(it for it in config.read_text().splitlines() if not it.startswith("#"))
    assert [line for line in lines if line not in live] == []


def test_the_example_is_within_two_points_of_scikit_learn(tmp_path):
    make_data("digits", tmp_path)
    flags = ("--set", f"data.path={tmp_path}", "--set", f"output.dir={tmp_path / 'out'}")
    run_forked(SOURCE / "configs/table.toml", *flags, "--set", "train.device=cpu")
    ours = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])["accuracy"]
    train, test = (
        np.loadtxt(tmp_path / it, delimiter=",", skiprows=1) for it in ("train.csv", "test.csv")
    )
    peer = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    with threadpool_limits(1):
        theirs = peer.fit(train[:, :-1], train[:, -1]).score(test[:, :-1], test[:, -1])
    print(f"allstep {ours:.2%}, scikit-learn {theirs:.2%}")
    assert ours >= theirs - 0.02 > 0.9
