import gzip
import json
import tracemalloc

import pytest

from grpokit import InputError
from grpokit.cli.main import main
from grpokit.text_files import open_text

HEADER = "question,answer\n"
PADDING = HEADER + "What is 2 + 5?,7\n" * 20_000
TEXTS = {
    "cp1252": ["Zoë has €5.", "It’s 20° today", "½ of 8", "Combien de crêpes a-t-il mangées ?", "£3", "3 × 4"],
    "cp1251": ["У Маши было пять яблок. Сколько яблок осталось?"],
    "cp1253": ["Η Μαρία έχει πέντε μήλα. Πόσα μήλα έμειναν;"],
    "gb18030": ["小明有五个苹果，吃了两个，还剩几个？"],
    "cp932": ["りんごが五個あります。残りは何個ですか。"],
    "cp949": ["사과가 다섯 개 있습니다. 몇 개가 남았습니까?"],
    **{name: ["7", "π ≤ 4 😀", "上午，上山"] for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


def read(path, data, limit=1 << 30, encoding=None):
    path.write_bytes(data)
    with open_text(path, limit, encoding) as file:
        return file.read()


@pytest.mark.parametrize(("encoding", "line"), [(name, line) for name, lines in TEXTS.items() for line in lines])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line):
    key = "cp1251" if encoding.startswith("utf") else encoding  # it must not touch a file in Unicode
    for before, after in [(HEADER, ""), (HEADER, PADDING), (PADDING, PADDING)]:
        text = read(tmp_path / "f", f"{before}{line},3\r\n{after}".encode(encoding), encoding=key)
        assert (text[len(before) :].partition("\n")[0], len(text)) == (f"{line},3", len(f"{before}{line},3\n{after}"))


def test_control_characters_stay_text(tmp_path):
    assert read(tmp_path / "f", b"\x1b[0m,1\n\x1a") == "\x1b[0m,1\n\x1a"


@pytest.mark.parametrize("saved", [bytes, gzip.compress])
def test_the_limit_is_on_the_size_after_gzip(tmp_path, saved):
    assert read(tmp_path / "f", saved(b"a" * 2048), 2048) == "a" * 2048
    with pytest.raises(InputError, match="larger than the limit of 2 KiB"):
        read(tmp_path / "f", saved(b"a" * 2049), 2048)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_letters_that_hold_the_byte_of_a_newline(tmp_path, encoding):
    text = "question\nપાંચ સફરજન\n上\nપાંચ\n"
    assert read(tmp_path / "f", f"\ufeff{text}".encode(encoding)) == text


def test_a_row_that_names_an_encoding_is_only_text(tmp_path):
    text = '<meta charset="windows-1251">,1\nZoë,2\n'
    assert read(tmp_path / "f", text.encode()) == text


@pytest.mark.parametrize(("before", "line"), [(HEADER, 3), (PADDING * 4, 80_006)], ids=["early", "late"])
def test_a_byte_that_is_not_utf8_is_named_by_its_line_and_nothing_is_guessed(tmp_path, refusal, before, line):
    (file := tmp_path / "rows.csv").write_bytes(f"{before}Zoë?,1\n".encode() + b"Zo\xeb?,2\n")
    message = refusal(main, ["data", str(file)])
    assert f"line {line}: the byte 0xeb is not UTF-8" in message
    assert "encoding: cp1252" in message


def test_the_key_names_a_legacy_encoding(tmp_path, refusal, capsys):
    (file := tmp_path / "rows.csv").write_bytes(f"{HEADER}Яблок?,2\n".encode("cp1251"))
    assert "that Python knows" in refusal(main, ["data", str(file), "--encoding", "ansi"])
    main(["data", str(file), "--encoding", "cp1251"])
    assert json.loads(capsys.readouterr().out)["question"] == "Яблок?"


def test_opening_a_file_does_not_hold_all_of_it(tmp_path):
    (tmp_path / "f").write_bytes(gzip.compress(b"x" * 2**25))
    tracemalloc.start()
    with open_text(tmp_path / "f", 2**30):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
