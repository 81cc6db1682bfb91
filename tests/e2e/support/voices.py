"""Synthetic speech, and its input features for transformers."""

import io
import subprocess

import soundfile
import soxr

WHISPER = "openai/whisper-tiny"
RATE = 16000


def speak(text, voice="en-us", rate=RATE):
    wav = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True
    )
    samples, own_rate = soundfile.read(io.BytesIO(wav.stdout), dtype="float32")
    return soxr.resample(samples, own_rate, rate) * 0.7


def encoded(samples, rate=RATE, kind="WAV", subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind, subtype=subtype)
    return file.getvalue()


def features(processor, samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    return processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
