"""data.tokenizer, through the `tokenizers` package."""

import re
import sys
from array import array
from typing import Any

from allstep._trainer.user_code import Key

# A tokenizer.json does not say which token ends a text. These are the usual names, best first.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def _open(key: Key) -> Any:
    remedy = f"run `{sys.executable} -m pip install 'tokenizers<1'`"
    try:
        import tokenizers
    except ImportError:
        raise key.error(remedy) from None
    if not tokenizers.__version__.startswith("0."):
        raise key.error(f"allstep cannot use tokenizers {tokenizers.__version__}: {remedy}")
    path = key.path(key.value)
    file = path / "tokenizer.json" if path.is_dir() else path
    is_local = path.exists() or path.suffix == ".json" or not _HUB_NAME.fullmatch(key.value)
    if is_local and not file.is_file():
        raise key.error(f"there is no file {file}")
    try:
        if is_local:
            return tokenizers.Tokenizer.from_file(str(file))
        return tokenizers.Tokenizer.from_pretrained(key.value)
    except Exception as error:  # The package raises no narrower kind.
        if is_local:
            raise key.error(f"{file} is not a tokenizer.json: {error}") from None
        raise key.error(
            f"there is no file {path}, and the hub gave no tokenizer.json for {key.value}: {error}"
        ) from None


class Tokenizer:
    def __init__(self, key: Key) -> None:
        self._inner = _open(key)
        # Some files ask for these, which would silently drop text or add to it.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.size = max(self._inner.get_vocab().values(), default=-1) + 1
        added = self._inner.get_added_tokens_decoder()
        self.special = {number for number, token in added.items() if token.special}

    def definition(self) -> str:
        return str(self._inner.to_str())

    def copy(self) -> Any:
        """A tokenizers.Tokenizer whose settings the caller may change."""
        return type(self._inner).from_str(self.definition())

    def encode(self, texts: list[bytes]) -> list[bytes]:
        """Each text's ids, as 64-bit integers."""
        decoded = [text.decode(errors="replace") for text in texts]
        encodings = self._inner.encode_batch_fast(decoded, add_special_tokens=False)
        return [array("q", encoding.ids).tobytes() for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))
