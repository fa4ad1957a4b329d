"""Decides what each column of the training table is used for."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from allstep._trainer.tables.columns import (
    MOST_CATEGORIES,
    MOST_DECLARED_CATEGORIES,
    Column,
    Encoder,
    Survey,
)
from allstep._trainer.tables.request import Request, counted, fold, quoted, some_of, with_nearest
from allstep._trainer.tables.table import Mask, Rows, Table
from allstep._trainer.task import InputError


@dataclass(frozen=True)
class Plan:
    features: list[Column]  # By name, so that the order of a file's columns does not matter.
    label: Column | None

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        try:
            fields = json.loads(text)
            label = fields["label"] and Column(**fields["label"])
            return cls([Column(**column) for column in fields["features"]], label)
        except (KeyError, TypeError) as error:
            raise InputError(f'the "table" in model.json is damaged: {error}') from None


def named_columns(request: Request) -> dict[str, str]:
    """The columns that the config names and the table must have, by their keys."""
    names = {"data.text": request.text, "data.prompt": request.prompt, "data.image": request.image}
    if request.labelled:
        names |= {"data.label": request.label, "data.completion": request.completion}
    return {key: name for key, name in names.items() if name}


def _feature_names(request: Request, tables: list[Table], warnings: list[str]) -> list[str]:
    names = {fold(name): name for table in reversed(tables) for name in table.names if name}
    for key, listed in (("data.ignore", request.ignore), ("data.categorical", request.categorical)):
        for name in listed:
            if fold(name) not in names:
                columns = with_nearest(name, [*names.values()])
                raise request.error(key, f"names {quoted(name)}, but the columns are {columns}")
    if request.text or request.prompt or request.image:
        return []
    for table in tables:
        warnings.extend(
            f"{table.name}: leaving out column {position + 1}, which has no name"
            for position, name in enumerate(table.names)
            if not name and table.filled[position]
        )
    left_out = {fold(request.label), *map(fold, request.ignore)}
    return [names[name] for name in sorted(names) if name not in left_out]


def learn(
    request: Request, tables: list[Table], rows: Iterable[tuple[Rows, Mask]], warnings: list[str]
) -> Plan:
    """`rows` are those of `tables`, each run with the mask of those that are held out."""
    declared = {*map(fold, request.categorical)}

    def survey(name: str, may_have_many: bool) -> Survey:
        most = MOST_DECLARED_CATEGORIES if may_have_many else MOST_CATEGORIES
        return Survey(name, tables[0], request.decimal, most)

    surveys = []
    for name in _feature_names(request, tables, warnings):
        for table in tables:
            if table.has(name) or not table.reader.omits_empty_columns:
                table.require(name, "is a feature unless data.ignore names it")
        surveys.append(survey(name, fold(name) in declared))
    has_classes = request.target == "class"
    label = survey(request.label, has_classes)
    for run, held_out in rows if request.label else ():
        training = run.filter(~held_out)
        for it in surveys:
            it.add(training[it.name])
        # A rare class may have all of its rows held out, and is a class all the same.
        label.add((run if has_classes else training)[request.label])

    features = [
        it.as_feature(fold(it.name) in declared, warnings) for it in surveys if not it.is_constant
    ]
    if constant := [it.name for it in surveys if it.is_constant]:
        warnings.append(
            f"{tables[0].name}: leaving out {counted(len(constant), 'column')} that all training "
            f"rows have alike: {some_of(constant)}"
        )
    if not (features or request.text or request.prompt or request.image):
        raise InputError(f"{tables[0].name} has no column beside the label to learn from")
    if not request.label:
        return Plan(features, None)
    if not has_classes:
        return Plan(features, label.as_value())
    is_declared = fold(request.label) in declared
    if not is_declared and label.numbers.prevail:
        _refuse_words_among_numbers(request, tables)
    return Plan(features, label.as_classes(is_declared, warnings))


def _refuse_words_among_numbers(request: Request, tables: list[Table]) -> None:
    """A stray word among numbered classes would otherwise become a class."""
    for table in tables:
        encoder = Encoder(table, request.decimal)
        for rows in table:
            cells = rows[request.label]
            cells.refuse(encoder.numbers(cells).missing, "is no label, and every row needs one")


def _describe_column(column: Column, is_label: bool) -> tuple[str, str]:
    if column.type == "category":
        values = f"{len(column.categories)} {'classes' if is_label else 'categories'}"
        values += f" ({some_of(column.categories, 6)})"
    else:
        unit = " days from 1970" if column.type == "date" else ""
        values = f"mean {column.mean:.6g}{unit}, standard deviation {column.std:.6g}"
    if is_label:
        return column.type, f"label: {values}"
    return column.type, f"feature: {values}" + ("; some cells missing" * column.has_missing)


def describe(request: Request, plan: Plan, table: Table) -> str:
    """Each column's type and use, as the comment lines that `allstep check` prints."""
    uses = {fold(name): ("", "left out by data.ignore") for name in request.ignore}
    uses |= {fold(column.name): _describe_column(column, False) for column in plan.features}
    for name, use in (
        (request.text, ("text", "input" if request.label else "input, and predicted")),
        (request.prompt, ("text", "prompt")),
        (request.completion, ("text", "completion, which is predicted")),
        (request.image, ("image file", "input")),
    ):
        if name:
            uses[fold(name)] = use
    if plan.label:
        uses[fold(request.label)] = _describe_column(plan.label, True)
    lines = [("column", "type", "use")]
    lines += [(quoted(name), *uses.get(fold(name), ("", "not used"))) for name in table.names]
    width = max(len(name) for name, _, _ in lines)
    text = "".join(f"# {name:{width}}  {kind:10}  {use}\n" for name, kind, use in lines)
    if plan.features:
        inputs = sum(max(width, 1) for column in plan.features for width in column.widths())
        text += f"# The features make {counted(inputs, 'input')} of the model.\n"
    return text
