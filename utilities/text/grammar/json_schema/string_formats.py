"""The values of `format` that are enforced, as patterns. Any other is an annotation, as the standard has it."""

from __future__ import annotations

# RFC 3339. February always has 29 days.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_HOUR_AND_MINUTE})"
# ISO 8601, which unlike RFC 3339 may skip a unit and have a fraction of a second. pydantic writes both.
_SECONDS = r"\d+(\.\d+)?S"
_HOURS = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_DURATION = rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Return the pattern of RFC 4291. Of its eight groups, `::` stands for some, and the last two may be IPv4."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"({group}:{group}|{_IPV4})"
    afters = ["", group, *(f"({group}:){{{count}}}{last_two}" for count in range(6))]  # by their number of groups
    befores = [f"({group}(:{group}){{0,{count}}})?" for count in range(6, -1, -1)]
    shortened = [f"{before}::{after}" for before, after in zip([*befores, ""], afters, strict=True)]
    return f"({group}:){{6}}{last_two}|{'|'.join(shortened)}"


def _uri() -> str:
    """Return the pattern of RFC 3986."""

    def text(others: str) -> str:
        return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"

    authority = rf"({text(':')}*@)?(\[[0-9A-Fa-f:.]+\]|{text('')}*)(:\d*)?"
    path = f"//{authority}(/{text(':@/')}*)?|/?({text(':@')}{text(':@/')}*)?"
    return rf"[A-Za-z][A-Za-z0-9+.-]*:({path})(\?{text(':@/?')}*)?(#{text(':@/?')}*)?"


FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": _DURATION,
        "hostname": _HOSTNAME,
        "email": rf"{_EMAIL_ATOM}(\.{_EMAIL_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}
