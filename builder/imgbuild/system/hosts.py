"""Recognising loopback addresses."""

import ipaddress
import re


def is_loopback(host: str) -> bool:
    """Whether `HOST[:PORT]` is this machine."""
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
