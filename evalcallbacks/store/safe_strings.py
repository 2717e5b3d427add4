"""The allowlist of hyperparameter strings. A password can look like any word, so a string needs a known name too."""

import re

HIDDEN = "(hidden)"
MAX_LENGTH = 256

#: The last word of a name whose value describes the experiment, in the singular.
_DESCRIPTIVE_WORDS = frozenset(
    """
    accelerator act activation algo algorithm arch architecture attention attn backbone backend bias cache checkpoint
    ckpt class column corpus criterion data dataset decay decoder device dir directory distribution domain dtype
    embedding encoder encoding experiment family file filename fn folder format framework function impl implementation
    init initializer interval kind lang language layout level loss method metric mode model module monitor name norm
    normalization objective opt optim optimiser optimizer padding path policy pooling precision preset project
    quantization reduction repo revision root sampler scaling schedule scheduler scheme shard side size split stage
    strategy style subset tag target task tokenizer truncation type unit variant version
    """.split()  # noqa: SIM905
)
#: Values that are settings under any name.
_SETTING_VALUES = frozenset(
    """
    adafactor adam adamw all alibi auto bf16 bfloat16 constant cosine cpu cuda ddp default eager epoch exponential false
    float16 float32 fp16 fp32 fp8 fsdp full geglu gelu kaiming large layernorm learned left linear lion lora max mean
    medium min muon none normal relu right rmsnorm rope rotary sdpa sgd silu sinusoidal small step sum swiglu tanh
    true uniform wsd xavier
    """.split()  # noqa: SIM905
)
_SPECIAL_TOKEN_ROLES = frozenset({"bos", "eos", "eot", "pad", "unk", "mask", "sep", "cls", "special", "stop"})
_OBJECT_STORE_SCHEMES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "hdfs", "file"})

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
_SPECIAL_TOKEN = re.compile(r"<[\w|/]{1,30}>|\[[A-Z]{1,10}\]")
_TYPE_DESCRIPTION = re.compile(r"<(\w+ object|class \w+|function \w+|\w+\.\w+)>|torch\.[a-z]+\d*")
# An "@" after the authority means an unescaped password, whose extent is unknown.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*)://([^/?#]*@)?(?P<host>[\w.-]*(:\d+)?)(?P<path>/[^?#@]*)?([?#][^@]*)?", re.IGNORECASE
)
#: Issued keys whose parts are short enough to pass as words: those with a vendor's prefix, and UUIDs.
_KEY_FORMAT = re.compile(
    r"(?<![^\W_])((sk|gh[opsu]|github_pat|glpat|xox[a-z])[-_]|AKIA|ASIA[A-Z0-9]{16}|AIza|(?i:bearer|basic|token) )"
    r"|hf_[A-Za-z0-9]{16}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}"
)


def split_words(name: str) -> list[str]:
    """Split an identifier into lowercase words.

    >>> split_words("X-wandbAPIKey_2")
    ['x', 'wandb', 'api', 'key']
    """
    return [word.lower() for word in _WORD.findall(name) if not word.isdecimal()]


def is_readable(text: str) -> bool:
    """Return whether `text` is an identifier or a path made of words, not random characters or `key=value` pairs.

    >>> is_readable("HuggingFaceTB/SmolLM2-135M"), is_readable("3f9a1c7e5b2d8046"), is_readable("a?sig=b")
    (True, False, False)
    """
    if (
        len(text) > MAX_LENGTH
        or _KEY_FORMAT.search(text)
        or not re.fullmatch(r"([A-Za-z]:\\|cuda:)?[\w./\\~*+, -]*", text)
    ):
        return False
    for segment in re.findall(r"[^\W_]{9,}", text):
        words = _WORD.findall(segment)
        if len(segment) > 32 or len(segment) < 3 * len(words) or max(map(len, words), default=0) > 20:
            return False
    return True


def filter_string(name: str, value: str) -> str:
    """Return the part of the hyperparameter `name`'s string `value` that is on the allowlist, or `HIDDEN`."""
    words = split_words(name) or [""]
    if value.lower() in _SETTING_VALUES or _TYPE_DESCRIPTION.fullmatch(value) or not value:
        return value
    if url := _URL.fullmatch(value):
        # In other schemes the path can be the credential, as in a webhook URL.
        path = (url["path"] or "") if url["scheme"] in _OBJECT_STORE_SCHEMES else ""
        is_safe = is_readable(url["host"].replace(":", "/") + path)
        return f"{url['scheme']}://{url['host']}{path}" if is_safe else HIDDEN
    if _SPECIAL_TOKEN.fullmatch(value) and _SPECIAL_TOKEN_ROLES.intersection(words):
        return value
    is_descriptive = words[-1] in _DESCRIPTIVE_WORDS or words[-1].removesuffix("s") in _DESCRIPTIVE_WORDS
    return value if is_descriptive and is_readable(value) else HIDDEN
