"""Transcriptions, speech and images, through the server and the command."""

import base64
import functools
import io
import itertools
import json
import urllib.request
import wave
import zlib

import openai
import pytest
from openai.types.audio import TranscriptionVerbose
from PIL import Image

from hanzo_engine import Audio
from support import (
    MODEL,
    RECORDING,
    TESTS,
    WHISPER,
    Server,
    assert_error,
    assert_fits_specification,
    eventually,
    run,
)

IMAGES, SPEECH, TRANSCRIPTIONS = "/v1/images/generations", "/v1/audio/speech", "/v1/audio/transcriptions"
SAID = "to the park"
WORDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
HAT = {"prompt": "a red hat", "size": "64x48", "seed": 7}


@pytest.fixture(scope="module")
def server(tiny):
    with Server("serve", MODEL, "--port=0", "--api-key=secret", "--max-requests=2", key="secret") as server:
        dia = {"model_id": str(tiny["dia"]), "dac_model_id": str(tiny["dac"])}
        voxtral = {"model_id": str(tiny["voxtral"]), "name": "voxtral"}
        for settings in [{"model_id": WHISPER}, dia, {"model_id": str(tiny["schnell"])}, voxtral]:
            assert (response := server.send("/v1/models/load", settings)).status == 200, response.text
        yield server


def test_the_sdk_transcribes_in_every_format(client):
    def transcribe(**fields):
        return client.audio.transcriptions.create(model="default", file=RECORDING, **fields)

    text = transcribe().text
    assert SAID in text and transcribe(response_format="text", language="en", temperature=0) == text + "\n"
    assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    full = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert full.language == "en" and SAID in full.segments[-1].text and 1 < full.segments[-1].end <= full.duration + 1
    spanish = TESTS / "expected/speech/spanish.mp3"
    transcription = client.audio.transcriptions.create(model="default", file=spanish).text
    assert client.audio.translations.create(model="default", file=spanish).text not in ("", transcription)


def test_verbose_json_validates_as_the_sdks_type(server):
    def verbose(recording):
        raw = server.client.audio.transcriptions.with_raw_response
        text = raw.create(model="default", file=recording, response_format="verbose_json").text
        return TranscriptionVerbose.model_validate_json(text, strict=True)

    full = verbose(TESTS / "expected/speech/browser.webm")
    assert SAID in full.text
    spoken = "".join(
        server.send("/detokenize", {"model": WHISPER, "tokens": each.tokens}).json["content"] for each in full.segments
    )
    assert spoken.strip() == full.text
    for segment in full.segments:
        assert segment.compression_ratio == pytest.approx(
            len(full.text) / len(zlib.compress(full.text.encode())), rel=0.05
        )
        assert (segment.seek, segment.temperature) == (
            0,
            0,
        ) and -1 < segment.avg_logprob < 0 < segment.no_speech_prob < 0.6
    assert verbose(("silence.wav", Audio([0.0] * 800, 16_000).to_wav())).segments == []


def test_the_sdk_gets_words_and_may_send_other_servers_defaults(client):
    defaults = {"top_p": 1.0, "use_beam_search": False, "n": 1, "temperature_inc": 0.2, "seed": 3}
    full = client.audio.transcriptions.create(
        model="default", file=RECORDING, chunking_strategy="auto", stream=False, extra_body=defaults, **WORDS
    )
    assert [word.word for word in full.words] == full.text.split() and SAID in full.text
    assert all(word.start <= word.end <= after.start for word, after in itertools.pairwise(full.words))


def test_an_upload_may_be_large_and_silence_gives_no_words(client):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, 48000, 0, "NONE", ""))
        sound.writeframes(bytes(3 << 20))
    assert client.audio.transcriptions.create(model="default", file=("a.wav", file.getvalue())).text == ""


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"file": ("a.mp3", b"")}, "file", "empty"),
        ({"file": ("a.mp3", b"not sound" * 99)}, "file", "WAV"),
        ({"language": "english"}, "language", "code"),
        ({"temperature": "hot"}, "temperature", "hot"),
        ({"response_format": "xml"}, "response_format", "srt"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        (WORDS | {"timestamp_granularities": ["letter"]}, "timestamp_granularities[0]", "`word`"),
        (WORDS | {"model": "voxtral"}, "timestamp_granularities", "cannot time words"),
        ({"include": ["logprobs"]}, "include", "logprobs"),
        ({"known_speaker_names": ["Ada"]}, "known_speaker_names", "speakers"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy", "voice detector"),
        ({"extra_body": {"hotwords": "Brest"}}, "hotwords", "`prompt`"),
        ({"extra_body": {"repetition_penalty": 1.3}}, "repetition_penalty", "`temperature`"),
        ({"extra_body": {"to_language": "de"}}, "to_language", "translations"),
        ({"stream": True}, "stream", "whole"),
        ({"model": MODEL}, "model", "cannot transcribe"),
    ],
)
def test_a_bad_form_names_its_field(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.audio.transcriptions.create(**{"model": "default", "file": RECORDING} | fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (TRANSCRIPTIONS, {}, "file", "required"),
        (TRANSCRIPTIONS, {"file": str(RECORDING)}, "file", "--media-dir"),
        (SPEECH, {"input": " "}, "input", "no text"),
        (SPEECH, {"input": "Hi", "response_format": "mp3"}, "response_format", "wav"),
        (SPEECH, {"input": "Hi", "speed": 2}, "speed", "one speed"),
        (SPEECH, {"input": "Hi", "instructions": "Whisper it."}, "instructions", "takes none"),
        (SPEECH, {"input": "Hi", "ref_audio": "data:;base64,AA=="}, "ref_audio", "cloned"),
        (SPEECH, {"input": "Hi", "max_new_tokens": 9}, "max_new_tokens", "`max_seconds`"),
        (IMAGES, HAT | {"size": "big"}, "size", "1024x768"),
        (IMAGES, HAT | {"size": "4096x4096"}, "size", "2048"),
        (IMAGES, HAT | {"n": 11, "stream": True}, "n", "10"),
        (IMAGES, HAT | {"model": MODEL}, "model", "cannot make images"),
    ],
)
def test_a_bad_body_names_its_field(server, path, body, param, words):
    assert_error(server.send(path, body), 400, words, param)


def test_a_broken_form_is_refused(server):
    headers = {"x-api-key": "secret", "content-type": "multipart/form-data; boundary=x"}
    assert_error(server.send(TRANSCRIPTIONS, b"--x\r\nnonsense", headers), 400, "form cannot be read")


def test_a_chat_can_have_a_recording(server):
    def ask(part, model="voxtral"):
        return server.chat([part, {"type": "text", "text": "What?"}], model=model, max_tokens=2)

    data = base64.b64encode(RECORDING.read_bytes()).decode()
    inline = {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}
    by_data = ask(inline).json
    by_url = ask({"type": "audio_url", "audio_url": f"data:audio/mpeg;base64,{data}"}).json
    assert by_data["choices"] == by_url["choices"] and by_data["usage"]["prompt_tokens"] > 25
    assert_error(ask(inline, MODEL), 400, "hear")
    assert_error(ask({"type": "audio_url", "audio_url": str(RECORDING)}), 400, "--media-dir")
    assert_error(ask({"type": "audio_url", "audio_url": server.url}), 400, "private address")


def test_speech_is_wav_or_pcm_and_a_voice_repeats(client):
    def speak(voice, **fields):
        limit = {"max_seconds": 0.05}
        return client.audio.speech.create(model="default", input="Hello", voice=voice, extra_body=limit, **fields)

    spoken = speak("alloy")
    assert spoken.response.headers["content-type"] == "audio/wav"
    assert speak("alloy").content == spoken.content != speak("echo").content
    with wave.open(io.BytesIO(spoken.content)) as sound:
        seconds = sound.getnframes() / sound.getframerate()
    assert seconds > 0 and len(speak("alloy", response_format="pcm").content) == round(seconds * 24000) * 2


def test_images_come_as_urls_in_base64_or_as_a_stream(server, client):
    linked = server.send(IMAGES, HAT | {"n": 2}).json
    assert_fits_specification(server, IMAGES, linked)
    assert [each["seed"] for each in linked["data"]] == [7, 8]
    first, second = (urllib.request.urlopen(each["url"]).read() for each in linked["data"])
    assert Image.open(io.BytesIO(first)).size == (64, 48) and first != second
    assert_error(server.send("/v1/images/files/none.png"), 404, "no such image")

    fields = {"prompt": HAT["prompt"], "size": HAT["size"], "extra_body": {"seed": 8}}
    assert base64.b64decode(client.images.generate(**fields, response_format="b64_json").data[0].b64_json) == second
    *steps, last = client.images.generate(**fields, stream=True)
    assert [(step.step, step.steps) for step in steps] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert last.type == "image_generation.completed" and base64.b64decode(last.b64_json) == second


def test_chats_go_on_during_long_jobs_which_end_when_their_clients_leave(server):
    jobs = [server.begin(IMAGES, HAT | {"size": "512x512", "steps": 200, "n": 10}) for _ in range(3)]
    eventually(lambda: server.metric("requests_in_flight") == 3)
    assert server.chat(max_tokens=2).status == 200
    assert server.metric("requests_running") + server.metric("requests_waiting") == 3
    for job in jobs:
        job.close()
    eventually(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)


def test_parakeet_times_words_and_names_the_fields_that_it_refuses(tiny):
    with Server("serve", tiny["parakeet_tdt"], "--port=0") as server:
        transcribe = functools.partial(server.client.audio.transcriptions.create, model="default", file=RECORDING)
        full = transcribe(**WORDS)
        assert full.words and [word.word for word in full.words] == full.text.split()
        for field, value in [("language", "en"), ("prompt", "Names"), ("temperature", 0.5)]:
            with pytest.raises(openai.BadRequestError, match="Parakeet") as refusal:
                transcribe(**{field: value})
            assert refusal.value.param == field
    assert run("transcribe", tiny["parakeet_tdt"], "-a", RECORDING).stdout == full.text + "\n"


def test_the_commands_transcribe_speak_and_generate_images(tiny, tmp_path):
    transcribe = ["transcribe", WHISPER, "-a", RECORDING, "--word-timestamps"]
    transcription = json.loads(run(*transcribe, "--output-format=json").stdout)
    assert (
        SAID in transcription["text"]
        and [word["text"] for word in transcription["words"]] == transcription["text"].split()
    )
    assert "--output-format json" in run(*transcribe).stderr

    speak = ["speak", tiny["dia"], "--dac-model-id", tiny["dac"], "-p", "Hello", "--seed=1", "--max-seconds=0.05"]
    assert run(*speak, "-o", tmp_path / "a.wav").returncode == 0
    with wave.open(str(tmp_path / "a.wav")) as sound:
        assert sound.getnframes() > 0
    assert "must end in .wav" in run(*speak, "-o", tmp_path / "a.mp3").stderr

    draw = ["draw", tiny["schnell"], "-p", "a hat", "--height=32", "--seed=3"]
    assert "b-2.png has seed 4" in run(*draw, "--width=48", "-n2", "-o", tmp_path / "b.png").stdout
    assert Image.open(tmp_path / "b-1.png").size == (48, 32)
    assert "cannot write" in run(*draw, "-o", tmp_path / "none/c.png").stderr
    assert "multiple of 16" in run(*draw, "--width=50", "-o", tmp_path / "c.png").stderr
    assert not (tmp_path / "c.png").exists()

    lines = f"/audio {RECORDING}\nWhat?\n/save {tmp_path / 'chat.json'}\n"
    assert run("run", tiny["voxtral"], "--max-tokens=2", stdin=lines).returncode == 0
    part = json.loads((tmp_path / "chat.json").read_text())["messages"][0]["content"][0]
    assert base64.b64decode(part["audio_url"]["url"].split(",")[1]) == RECORDING.read_bytes()
