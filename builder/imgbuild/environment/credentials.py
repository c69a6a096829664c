"""Which files hold a credential. Names and contents are only signs, so no caller may rely on finding every one."""

import fnmatch
import re

HEAD = 8192  # How much of a file is looked at.
_DIRECTORIES = r"\.ssh|\.gnupg|\.aws|\.azure|\.kube|\.docker|\.globus|\.password-store|\.config/(gcloud|gh|rclone)"
_IN_PRIVATE_DIRECTORY = re.compile(rf"(^|/)({_DIRECTORIES})(/|$)")
_NAMES = """.env .netrc _netrc .git-credentials .pgpass .my.cnf .s3cfg .vault-token .htpasswd id_rsa id_dsa id_ecdsa*
    id_ed25519* x509up_u* credentials .credentials token *.token kaggle.json"""
_BINARY = re.compile(r"\.(p12|pfx|keytab)$|/krb5cc_\w+$")
_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES.split())))
_HARMLESS = re.compile(r"(\.(pub|example|sample|template|dist)|/known_hosts(\.old)?|/authorized_keys)$")
_SETTINGS = re.compile(
    r"(\.(conf|cfg|ini|toml|ya?ml|json|txt|list|sources|sh|env)|/\.env\..+|/\.\w+rc|/\.\w*profile|/config)$"
)
# Installed packages come with keys for their tests, and passwords in their examples.
_IN_PACKAGE = re.compile(
    r"^/usr/(local/)?(share|include|go)/|^/usr/lib|/(site-packages|dist-packages|node_modules|pkgs|lib/python[\d.]+)/"
    r"|/(\.cargo/registry|go/pkg|\.julia/packages)/"
)
_TOKENS = (b"ghp_", b"gho_", b"ghs_", b"github_pat_", b"glpat-", b"hf_", b"pypi-AgE", b"sk-ant-", b"sk-proj-", b"AKIA")
_TOKEN = re.compile(rb"\b(%b)(?=[\w-]*[A-Z])(?=[\w-]*[a-z\d])[A-Za-z0-9][\w-]{15,}" % b"|".join(_TOKENS))
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+([\w-]+: .*\n\s*)*[A-Za-z0-9+/]{40}")
_URL_PASSWORD = re.compile(rb"://[\w.%+-]+:[^/\s@$<{%*][^/\s@]*@\w")
# In lower case: a telling name, and a value that is no plain word and no reference.
_ASSIGNMENT = re.compile(
    rb"""(passw(or)?d|secret|(api|access|secret)_?key|token|"auth)["']?[ \t]*[=:][ \t]*["']?(?=\S*\d)\w[^\s(]{7}"""
)
_HEADER = re.compile(rb"authorization: *(basic|bearer) +[a-z0-9+/._-]{16}")  # As CI leaves it in .git/config.


def holds_credential(path: str, head: bytes) -> bool:
    """`head` is the start of the file, and `path` its place in an image."""
    if not head.strip() or is_packaged(path) or _HARMLESS.search(path):
        return False
    if b"\0" in head:
        return _BINARY.search(path) is not None
    if _NAME.fullmatch(path.rpartition("/")[2]) or (b"PRIVATE KEY" in head and _KEY.search(head)):
        return True
    if any(start in head for start in _TOKENS) and _TOKEN.search(head):
        return True
    return bool(_SETTINGS.search(path) or _IN_PRIVATE_DIRECTORY.search(path)) and holds_password(head)


def holds_password(text: bytes) -> bool:
    """Whether settings or a command give a password, outside comments."""
    in_force = re.sub(rb"(?m)^[ \t]*#.*", b"", text) if b"#" in text else text
    return bool(
        _URL_PASSWORD.search(in_force) or _ASSIGNMENT.search(lower := in_force.lower()) or _HEADER.search(lower)
    )


def is_suspect(path: str) -> bool:
    """Whether a file is worth reading, where there are too many to read them all."""
    name = path.rpartition("/")[2]
    if _NAME.fullmatch(name) or name.endswith((".pem", ".key", "_key", ".env", ".p12", ".pfx", ".keytab")):
        return True
    return ("/." in path or path.startswith("/etc/")) and bool(_SETTINGS.search(path) or is_private_place(path))


def is_private_place(path: str) -> bool:
    """Whether it is where programs keep credentials, or where people may have typed one."""
    return bool(_IN_PRIVATE_DIRECTORY.search(path) or re.search(r"/\.\w+_history$", path)) and not is_packaged(path)


def is_packaged(path: str) -> bool:
    return _IN_PACKAGE.search(path) is not None
