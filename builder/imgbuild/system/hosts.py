"""Which hosts are this machine, and whose certificates it trusts."""

import ipaddress
import os
import re


def is_loopback(host: str) -> bool:
    """Whether `HOST[:PORT]` is this machine."""
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def certificate_bundle() -> str | None:
    """Return this machine's CA bundle, which includes a company's own CAs."""
    named = [os.environ.get(name) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
    usual = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"]
    return next((path for path in (*named, *usual) if path and os.access(path, os.R_OK)), None)
