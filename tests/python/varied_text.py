"""Seeded strings of many scripts, emoji, code and runs of white space."""

import random

SAMPLE = (
    "the quick brown fox isn't I'LL they've 'S naïve Straße İstanbul привет κόσμε שלום مرحبا "
    "नमस्ते สวัสดี 你好世界 こんにちは カタカナ 한국어 😀 👩\u200d👧 🇫🇷 ❤️ 1 42 1234567 ٣٤ ½ Ⅷ 3.14 "
    "f(x) a[i]+=1; </div> snake_case camelCase #! ... --> $5 \\n https://example.com/a?b=c "
    "e\u0301 a\u0307\u0323 \u1112\u1161\u11ab \uac00\u11a7 \u212b \u0958 \0 \x1c \u200b \ufeff "
    "<|end|> <|end|>x <|en <left> <right> word café cafe\u0301 <|im_end|> <|endoftext|>"
)
WORDS = SAMPLE.split(" ")
SPACES = ["", "", "  ", "     ", "\n\n", "\r\n", " \n ", *"   \n\t\xa0\u3000\x85\u180e"]
BLOCKS = [(0, 0x7F), (0x80, 0x52F), (0x1100, 0x11FF), (0x2000, 0x2BFF), (0x3041, 0x9FA5), (0x1F600, 0x1F64F)]


def varied_strings(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)

    def piece() -> str:
        if rng.random() < 0.8:
            return rng.choice(WORDS) + rng.choice(SPACES)
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 6)))

    return ["".join(piece() for _ in range(rng.randint(0, 16))) for _ in range(count)]
