"""Draw the chart in docs/speed.md from its table: each tool's best speed on the short clips.

python tools/make_chart.py
"""

from collections import defaultdict
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CODECS = {
    "mimi": "Mimi",
    "encodec": "EnCodec",
    "speechtokenizer": "SpeechTokenizer",
    "hubert": "HuBERT Base",
    "snac": "SNAC",
    "wavtokenizer": "WavTokenizer",
    "qwen3tts": "Qwen3-TTS",
    "dac": "DAC",
    "s3": "S3Tokenizer",
    "higgs": "Higgs Audio v2",
    "neucodec": "NeuCodec",
    "xcodec2": "X-Codec2",
}
TOOLS = {
    "wdsproc fp32": "wdsproc",
    "onnx": "ONNX Runtime",
    "loop": "Publisher's loop",
    "padded": "Padded batches",
}
WIDTH, LEFT, ROW = 720, 250, 20


def best_speeds(page: str) -> dict[str, dict[str, float]]:
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if len(cells) > 3 and cells[1] == "short" and (tool := cells[2].partition(",")[0]) in TOOLS:
            speeds[cells[0]][tool] = max(speeds[cells[0]].get(tool, 0), float(cells[3]))
    return speeds


def draw(speeds: dict[str, dict[str, float]]) -> str:
    scale = (WIDTH - LEFT - 50) / max(max(tools.values()) for tools in speeds.values())
    parts, y = ['<text x="12" y="24">Seconds of audio a second, tar to tar, on the CPU</text>'], 40
    for codec, tools in speeds.items():
        parts.append(f'<text x="12" y="{y + 13}" font-weight="bold">{CODECS[codec]}</text>')
        for tool in filter(tools.get, TOOLS):
            width, colour = tools[tool] * scale, "#3563d6" if tool.startswith("wdsproc") else "#aab2c0"
            parts += [
                f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{TOOLS[tool]}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{ROW - 4}" fill="{colour}"/>',
                f'<text x="{LEFT + width + 6:.0f}" y="{y + 13}">{tools[tool]:.1f}</text>',
            ]
            y += ROW
        y += ROW // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif"'
            ' font-size="13" fill="#1b2230">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(best_speeds((DOCS / "speed.md").read_text())))
