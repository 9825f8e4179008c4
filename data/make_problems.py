"""Write seeded word problems with worked solutions, in GSM8K's layout.

`python data/make_problems.py` rewrites the bundled train.jsonl and test.jsonl.

The two sets share no problem: a calculation such as 7 * 8 (or 8 * 7) belongs to one of them only.
Half of the test set also uses wordings that the training set never does.
"""

import argparse
import json
import operator
import random
from pathlib import Path

NAMES = "Ava Ben Chen Dara Eli Fatima Gus Hana Ivan Jade Kofi Lena Mateo Nina Omar Priya".split()
THINGS = "apples beads books buttons cards coins cookies marbles pencils shells stamps stickers".split()

# Each wording is a story and its question. The last three of an operation are kept for the test set.
UNSEEN_WORDINGS = 3
WORDINGS = {
    "add": [
        ("{name} has {a} {things} and gets {b} more.", "How many {things} does {name} have now?"),
        ("{name} has {a} {things}. {other} has {b} {things}.", "How many {things} do they have together?"),
        ("There are {a} {things} in a box. {name} puts in {b} more.", "How many {things} are in the box?"),
        ("{name} bought {a} {things} on Monday and {b} on Tuesday.", "How many {things} did {name} buy?"),
        ("{name} had {a} {things}. {other} gave {name} {b} {things}.", "How many {things} does {name} have?"),
        ("A shop sold {a} {things} in the morning and {b} in the evening.", "How many {things} did it sell?"),
        ("{other} has {a} {things}. {name} has {b} more than {other}.", "How many {things} does {name} have?"),
        ("A jar holds {a} large {things} and {b} small {things}.", "What is the total number of {things}?"),
        ("{name} found {b} {things} and already owned {a}.", "How many {things} does {name} own now?"),
        ("One shelf holds {a} {things} and another holds {b}.", "How many {things} are on the two shelves?"),
        ("{name} collected {a} {things} last week. This week {name} collected {b}.", "How many is that in all?"),
        ("A class made a pile of {a} {things}. The teacher brought another {b}.", "How many {things} are there?"),
    ],
    "subtract": [
        ("{name} has {a} {things} and gives away {b}.", "How many {things} does {name} have left?"),
        ("There are {a} {things} in a box. {name} takes out {b}.", "How many {things} are still in the box?"),
        ("{name} had {a} {things} and lost {b} of them.", "How many {things} does {name} have now?"),
        ("A shop had {a} {things}. It sold {b}.", "How many {things} remain?"),
        ("{name} has {a} {things}. {other} has {b}.", "How many more {things} does {name} have than {other}?"),
        ("{other} has {a} {things}. {name} has {b} fewer than {other}.", "How many {things} does {name} have?"),
        ("{name} needs {a} {things} and has {b} so far.", "How many more {things} does {name} need?"),
        ("Of {a} {things}, {b} are large and the rest are small.", "How many {things} are small?"),
        ("{name} gave {other} {b} {things} from a pile of {a}.", "How many {things} are left in the pile?"),
        ("A shelf held {a} {things} until {b} were removed.", "How many {things} are on the shelf now?"),
        ("{name} brought {a} {things} to school and handed out {b}.", "How many {things} did {name} keep?"),
        ("A class began with {a} {things} and used up {b}.", "How many {things} were not used?"),
    ],
    "multiply": [
        ("{name} has {a} bags with {b} {things} in each bag.", "How many {things} does {name} have?"),
        ("A box holds {b} {things}. {name} fills {a} boxes.", "How many {things} are in the boxes?"),
        ("{name} buys {b} {things} every day for {a} days.", "How many {things} does {name} buy?"),
        ("There are {a} rows of {b} {things}.", "What is the total number of {things}?"),
        ("{a} friends each bring {b} {things}.", "How many {things} do they have together?"),
        ("{other} has {b} {things}. {name} has {a} times as many.", "How many {things} does {name} have?"),
        ("A shop sells {things} in packs of {b}. It sold {a} packs.", "How many {things} did it sell?"),
        ("{name} gives {b} {things} to each of {a} children.", "How many {things} does {name} give away?"),
        ("{name} makes {a} piles. Every pile has {b} {things}.", "How many {things} are there?"),
        ("Each of {a} shelves holds {b} {things}.", "How many {things} are on the shelves?"),
        ("{name} collects {b} {things} per week and keeps going for {a} weeks.", "How many is that in all?"),
        ("A class has {a} tables, and the teacher sets {b} {things} on every table.", "How many {things} are used?"),
    ],
    "divide": [
        ("{name} shares {a} {things} equally among {b} friends.", "How many {things} does each friend get?"),
        ("{name} packs {a} {things} into boxes of {b}.", "How many boxes does {name} fill?"),
        ("There are {a} {things} in {b} equal rows.", "How many {things} are in each row?"),
        ("{name} bought {a} {things} over {b} days, the same number each day.", "How many was that a day?"),
        ("{b} children split {a} {things} evenly.", "How many {things} does each child have?"),
        ("A bag holds {b} {things}. {name} has {a} {things}.", "How many bags does {name} need?"),
        ("A shop sold {a} {things} in packs of {b}.", "How many packs did it sell?"),
        ("{name} divides {a} {things} into {b} equal piles.", "How many {things} are in one pile?"),
        ("{name} has {a} {things} and gives away {b} every day.", "How many days do the {things} last?"),
        ("{a} {things} are spread evenly over {b} shelves.", "How many {things} are on each shelf?"),
        ("{name} sorts {a} {things} into groups with {b} in a group.", "How many groups are there?"),
        ("A teacher deals {a} {things} to {b} tables so that all get the same.", "How many go to one table?"),
    ],
}
ARITHMETIC = {
    "add": ("+", operator.add, "The two amounts are put together, so add."),
    "subtract": ("-", operator.sub, "One amount is taken from the other, so subtract."),
    "multiply": ("*", operator.mul, "The same amount is repeated, so multiply."),
    "divide": ("/", operator.floordiv, "The amount is split into equal parts, so divide."),
}
# difficulty: (largest term of a sum, largest factor of a product, steps)
DIFFICULTIES = {1: (10, 10, 1), 2: (100, 20, 1), 3: (40, 12, 2), 4: (400, 30, 3), 5: (90_000, 900, 1)}
# A further step works on the result so far.
FURTHER_STEPS = {"add": "add {b} to", "subtract": "take {b} from", "multiply": "take {b} times"}


def draw_operands(rng: random.Random, operation: str, difficulty: int, test: bool) -> tuple[int, int]:
    """Draw two numbers with a whole, positive result. A quarter of all pairs belong to the test set."""
    largest_term, largest_factor, _ = DIFFICULTIES[difficulty]
    largest = largest_term if operation in ("add", "subtract") else largest_factor
    while True:
        x, y = rng.randint(2, largest), rng.randint(2, largest)
        # Seeded by the pair alone, so that sets made with different seeds do not overlap either.
        if (random.Random(f"{min(x, y)} {max(x, y)}").random() < 0.25) == test:
            return {"subtract": x + y, "divide": x * y}.get(operation, x), y


def work_step(operation: str, a: int, b: int) -> tuple[int, str]:
    """Return a step's result and its line of the worked solution."""
    symbol, apply, reason = ARITHMETIC[operation]
    return apply(a, b), f"{reason} {a} {symbol} {b} = {apply(a, b)}."


def make_problem(rng: random.Random, operation: str, difficulty: int, test: bool, unseen: bool) -> dict[str, object]:
    wordings = WORDINGS[operation]
    story, question = rng.choice(wordings[-UNSEEN_WORDINGS:] if unseen else wordings[:-UNSEEN_WORDINGS])
    name, other = rng.sample(NAMES, 2)
    a, b = draw_operands(rng, operation, difficulty, test)
    text = f"{story} {question}".format(name=name, other=other, things=rng.choice(THINGS), a=a, b=b)
    result, solution = work_step(operation, a, b)
    for _ in range(DIFFICULTIES[difficulty][2] - 1):
        further = rng.choice(list(FURTHER_STEPS)) if result > 1 else "add"
        b = rng.randint(1, result - 1) if further == "subtract" else rng.randint(2, 9)
        text += f" Then {FURTHER_STEPS[further].format(b=b)} that number."
        result, line = work_step(further, result, b)
        solution += f"\n{line}"
    return {
        "question": text,
        "answer": f"{solution}\n#### {result}",
        "operation": operation,
        "difficulty": difficulty,
        "wording": "unseen" if unseen else "seen",
    }


def make_problems(count: int, difficulty: int, seed: int, test: bool) -> list[dict[str, object]]:
    """Make `count` different problems, the same number for each operation."""
    rng = random.Random(f"{seed} {test}")
    problems: dict[object, dict[str, object]] = {}
    while len(problems) < count:
        turn, operation = divmod(len(problems), len(WORDINGS))
        problem = make_problem(rng, list(WORDINGS)[operation], difficulty, test, unseen=test and turn % 2 == 1)
        problems.setdefault(problem["question"], problem)
    return list(problems.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="folder for the two files")
    parser.add_argument(
        "--difficulty",
        type=int,
        choices=DIFFICULTIES,
        default=1,
        help="1: one step with terms up to 10; 2: larger numbers; 3: two steps; 4: three steps; 5: for a calculator",
    )
    parser.add_argument("--train", type=int, default=800, help="training problems, at most 50,000")
    parser.add_argument("--test", type=int, default=200, help="test problems, at most 10,000")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.train > 50_000 or args.test > 10_000:
        parser.error("the wordings give at most 50,000 training and 10,000 test problems")
    args.out.mkdir(parents=True, exist_ok=True)
    for name, count in (("train", args.train), ("test", args.test)):
        problems = make_problems(count, args.difficulty, args.seed, test=name == "test")
        lines = "".join(json.dumps(problem) + "\n" for problem in problems)
        (args.out / f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
