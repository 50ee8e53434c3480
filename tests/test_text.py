from harness.text import one_line, plural, printable


def test_plurals():
    counted = [plural(0, "node"), plural(1, "launch"), plural(1024, "launch"), plural(2, "process")]
    assert counted == ["0 nodes", "1 launch", "1,024 launches", "2 processes"]


def test_text_from_a_rank_cannot_steer_a_terminal():
    assert printable("\x1b[31mred\x1b[0m\r\nbell\x07\udc80") == "red\nbell\ufffd\ufffd"
    assert one_line("a\n  b\tc" + "d" * 20, 10) == "a b cdd..."
