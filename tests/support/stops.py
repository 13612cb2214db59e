"""What stop strings should do to a text, found the slow and obvious way."""


def read_a_character_at_a_time(text, stops, keep):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep else end - max(map(len, found))], True
    return text, False
