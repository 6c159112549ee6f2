from rich.console import Console

from lowkey import console

ROWS = [["猫猫", "a\nb"], ["[bold]a long name\x1b", "c"]]


def test_a_table_lines_up_and_keeps_names_as_text(capsys):
    console.say_table(["Name", "Value"], ROWS)
    assert capsys.readouterr().out.splitlines() == [
        "Name                    Value",
        "─" * 29,
        "猫猫                    a\\nb",
        "[bold]a long name\\x1b   c",
    ]


def test_a_narrow_terminal_folds_it(capsys, monkeypatch):
    narrow = Console(force_terminal=True, width=20, color_system=None, markup=False)
    monkeypatch.setattr(console, "stdout", narrow)
    console.say_table(["Name", "Value"], ROWS)
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 20 and "[bold]a" in output and "\\x1b" in output
