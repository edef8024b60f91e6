"""Lists the files of the public traces: where each comes from, and its SHA-256."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from wakman.traffic.public.derived import SessionReader, session_name, timed_trace, turn_trace

HOST = "https://raw.githubusercontent.com"
_MOONCAKE = "kvcache-ai/Mooncake/3cca71daccf2a7afb8fe3f0295358f70e3a69fdb"
_WEKA = "callanjfox/kv-cache-tester/94f6046dfd9c0c8bc0cdb24a5aa6579bac8669bf"
_LAST_SESSION = 739

CREDIT = """\
mooncake/ holds Kimi chat traffic from github.com/kvcache-ai/Mooncake (Qin et al., FAST 2025).
weka/ holds Claude Code conversations by Callan Fox, from github.com/callanjfox/kv-cache-tester.
Both are under the Apache License 2.0, which is in each folder. The .gz files are changed forms."""


class PublicFile(NamedTuple):
    name: str
    """The file's path within the folder of traces."""
    source: str | Callable[[SessionReader], bytes]
    """The file's path on the host, or the function that derives it."""
    sha256: str | None
    """The digest of the uncompressed content, since the bytes of gzip depend on its version."""


def session_source(number: int) -> str:
    return f"{_WEKA}/traces/{session_name(number)}.json"


_SAMPLED_SESSIONS = {
    2: "09912e673c0a8fb83db91c52aca6de5418ed179e6be313b72a8d5e23f3f9eaf7",
    12: "1785b98811f83c53fcc84ef6d3cc9e85cf5dd01f5980db589afe6f9075b51c65",
    15: "bbd437f46709abecb069ff057a16998126803316cd054ae5a986d1a587f99113",
    16: "e5ce2bfcb0a976737fb1f93a01b1a578ca01f7f9e90f0369359d8e8ba112c026",
    19: "1b70e709919ffefca8625d858c4af744d98dab7706b364f4b0a9dc3e01cfdb69",
    21: "b3e2fdd418914c9ff9a5f8ce4d7d45adb3312ab5514333259dcaabe83a78304b",
    22: "27575a01fd47e72321879460e4ac3d9a087ba7d858780c5f1a4b0278da2e5d2b",
    26: "84e843bd3a1c799b37bbb55e2f05699e6b3e05ed71c252cd06276a6d5e8c7a39",
    32: "2ccec2a1863b16f5300ab50c42deeada37ca85d5888c23a86694440419b58fd6",
    36: "9a714760cd1a5ae14f2af5b5ea7f69a85cfa6370b17a1cd55ec20baa61d5d9b9",
    43: "ab5e7cfaf61ad9270659143d53743b9c24fff8f0fc0588725bd557efd67024b9",
    44: "c95f123f65b4201eaa99e792a3eee24ffe9e76e7770cad8837c0a6cb1fdaa078",
    48: "d730584470b932ce2fbf9f7f18d4713984a2c6f83c73abe5adb7954e94b1524e",
    52: "848987a2077f2988195cd7ca84fbf821217022734dbfeb96c1299e6d7ebccf18",
    57: "95efcacf884f03df4478c28f0445905c76ba5517a8dc564189d99d394471465c",
    58: "aa29bdb1d33d21e6c5fde43b379671948ab9996b40d46c29cd65ac77c399b847",
    68: "5bfac86b20ce5ab43c6469794c91d9c64806aa1cef1bf50bc9d48aa0b3f9a251",
    72: "ff58ecc4764ce1d386190dff211c01ffd1eb63b7ffad20db1092cc69dda4fc50",
    76: "d58578b807e3ea6b13b6c5c4bea03152179ca8cfb20f6894d29c9dc51b0dab41",
    84: "878b56ee6ff6eb344683a43864c827ac61bedcc0948d21f12ac03f406dedd438",
    85: "2afd16a388683d8f384a9a29b03e42fc81a7f75b843ccd67c5a44a6f3c75f0c8",
    274: "9afd0a8a591a8696ba752c91b442d85a53e9fdc63cda5926c9edad2e27c8df87",
    277: "389988c4309ffe1759bdc3559c69b3e5840d7d2e87a44e2a02754df9d015c201",
    291: "035d48ef21ecff81233f258b5d547e6e272a3fade99bac958a40b6beeebd97c2",
}

FILES = (
    PublicFile(
        "mooncake/conversation.jsonl",
        f"{_MOONCAKE}/FAST25-release/traces/conversation_trace.jsonl",
        "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
    ),
    PublicFile("mooncake/LICENSE", f"{_MOONCAKE}/LICENSE-APACHE", None),
    PublicFile(
        "weka/LICENSE",
        f"{_WEKA}/LICENSE",
        "7a4cc3b22164f4accb2e7cecee4dc048c0fc4a2aa8a093e1c831569315b8561b",
    ),
    *(
        PublicFile(f"weka/sessions/{session_name(number)}.json", session_source(number), sha256)
        for number, sha256 in _SAMPLED_SESSIONS.items()
    ),
    PublicFile(
        "weka/sessions.jsonl.gz",
        partial(turn_trace, numbers=range(1, 251)),
        "39f7e27c419be3f1deff736f29c11cec70d3ad74f3734c373b16f3983b84488d",
    ),
    PublicFile(
        "weka/sessions-tuning.jsonl.gz",
        partial(turn_trace, numbers=range(251, 441)),
        "bef79c57a377c0f8153396f7b3857e100b5fc8ccf4c57daa6241c3fbd9524e1c",
    ),
    PublicFile(
        "weka/agents.jsonl.gz",
        partial(timed_trace, numbers=range(1, _LAST_SESSION + 1), count=200),
        "a59e34347e3360db76e10180575daa5db766865ecdbf8446908c15867d3cbc67",
    ),
)
