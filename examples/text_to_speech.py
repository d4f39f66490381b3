"""Speaks a text with a Piper voice, into a WAV file.

apt install espeak-ng; pip install huggingface_hub
python examples/text_to_speech.py "The cat sleeps on a warm stone." speech.wav
"""

import argparse
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gpufuse

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("speech", help="the WAV file to write")
    options = parser.parse_args()
    voice = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    model = gpufuse.connect(start=True).load(hf_hub_download(REPOSITORY, VOICE))
    scales = [voice["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    numbers = voice["phoneme_id_map"]

    command = ["espeak-ng", "-q", "--ipa", "--stdin", "-v", voice["espeak"]["voice"]]
    clauses = subprocess.check_output(command, input=options.text, encoding="utf-8")
    with wave.open(options.speech, "wb") as file:
        file.setparams((1, 2, voice["audio"]["sample_rate"], 0, "NONE", ""))
        for clause in filter(None, map(str.strip, clauses.splitlines())):
            phonemes = "_".join(sound for sound in f"^{clause}.$" if sound in numbers)
            ids = np.array([[numbers[sound][0] for sound in phonemes]])
            sound = model(ids, np.array([ids.size]), np.array(scales, np.float32))
            file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    main()
