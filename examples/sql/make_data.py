"""Write a small SQLite database, and questions about it with a query that answers each."""

import argparse
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

NAMES = """Ava Ben Cleo Dan Eva Finn Gia Hugo Iris Jon Kara Leo Mia Nils Omar Pia Raj Sara Tom Uma
Vera Will Xena Yan Zoe Abel Bea Carl Dora Emil Fay Gus Hana Ivan Jade Kofi Lena Max Nora Otto""".split()
CITIES = "Paris Rome Oslo Lima Cairo Tokyo Berlin Madrid".split()
TEAMS = "sales design support finance legal research".split()
# A question's wordings, and its query. The last wording of each is held out.
KINDS = [
    (["How many people live in {city}?", "Count the staff in {city}.", "How many of the staff are based in {city}?"],
     "SELECT COUNT(*) FROM staff WHERE city = '{city}'"),
    (["Who works in {team}?", "List the people in the {team} team.", "Name everyone in {team}."],
     "SELECT name FROM staff WHERE team = '{team}'"),
    (["How old is {name}?", "What is the age of {name}?", "Give {name}'s age."],
     "SELECT age FROM staff WHERE name = '{name}'"),
    (["Where does {name} live?", "Which city is {name} in?", "In what city does {name} live?"],
     "SELECT city FROM staff WHERE name = '{name}'"),
    (["How much does {name} earn?", "What is {name}'s salary?", "What is {name} paid?"],
     "SELECT salary FROM staff WHERE name = '{name}'"),
    (["Who is older than {age}?", "List the people over {age}.", "Name everyone whose age is above {age}."],
     "SELECT name FROM staff WHERE age > {age}"),
    (["How many people are younger than {age}?", "Count the staff under {age}.", "How many are below age {age}?"],
     "SELECT COUNT(*) FROM staff WHERE age < {age}"),
    (["What is the average salary in {city}?", "Find the mean pay in {city}.", "Give the average salary of {city}."],
     "SELECT AVG(salary) FROM staff WHERE city = '{city}'"),
]  # fmt: skip


def write_database(file: Path, rng: random.Random) -> None:
    file.unlink(missing_ok=True)
    cities = [*CITIES, *rng.choices(CITIES, k=len(NAMES) - len(CITIES))]  # none is empty, and their sizes differ
    people = [
        (name, city, rng.choice(TEAMS), rng.randint(22, 64), 1000 * rng.randint(30, 120))
        for name, city in zip(NAMES, cities, strict=True)
    ]
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("CREATE TABLE staff (name TEXT, city TEXT, team TEXT, age INTEGER, salary INTEGER)")
        database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", people)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/sql-data"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    write_database(database := options.out / "staff.sqlite", rng := random.Random(options.seed))
    for split, wordings, draws in (("train", slice(-1), 800), ("test", slice(-1, None), 400)):
        queries = {}
        for asked, query in rng.choices(KINDS, k=draws):
            values = {"name": rng.choice(NAMES), "city": rng.choice(CITIES), "team": rng.choice(TEAMS)}
            values["age"] = str(rng.randint(25, 60))
            queries[rng.choice(asked[wordings]).format(**values)] = query.format(**values)
        rows = ({"question": question, "db": str(database), "gold_sql": query} for question, query in queries.items())
        (options.out / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
