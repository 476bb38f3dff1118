"""An engine that says what a test tells it to, one byte for each token."""

import threading

import numpy as np

from chat.sample_tokenizers import BYTE_EOS, byte_tokenizer
from ktformats.errors import InputError
from ktrt.api import Model
from ktrt.chat import ChatTemplate, Tokenizer
from ktrt.engine.request import Failure, Sampling, Token

NAME = "org/scripted"
REPLY = "Hi, 世界🙂! Bye."
DEFAULTS = Sampling(temperature=0.7, top_k=20, top_p=0.8)
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
PATIENCE = 10  # Seconds after which a test has hung.

BYTES = byte_tokenizer()


class ScriptedEngine:
    max_model_len = 256

    def __init__(self):
        self.reset()

    def reset(self):
        self.alive = True
        self.reply = REPLY
        self.failure = None  # A message, sent after the reply in place of the stop token.
        self.stall = False  # After the reply, say nothing until cancelled.
        self.requests = []
        self.submitted = threading.Event()
        self.saw_cancel = threading.Event()

    @property
    def last_prompt(self):
        return BYTES.decode(self.requests[-1].prompt)

    def submit(self, request):
        room = self.max_model_len - len(request.prompt)
        if not request.prompt or room < 1 or max(request.prompt) > BYTE_EOS:
            raise InputError("The prompt does not fit the model.", "prompt")
        limit = room if request.max_tokens is None else request.max_tokens
        if not 1 <= limit <= room:
            raise InputError("max_tokens does not fit the context.", "max_tokens")
        self.requests.append(request)
        self.submitted.set()
        arguments = (request, list(self._events(request, limit)), self.saw_cancel)
        threading.Thread(target=self._play, args=arguments, daemon=True).start()

    def logits(self, token_ids):
        return np.eye(BYTE_EOS + 1, dtype=np.float32)[token_ids]

    def close(self):
        self.alive = False

    def _events(self, request, limit):
        script = BYTES.encode(self.reply).ids
        if not (self.failure or self.stall):
            script += [BYTE_EOS] * limit
        for count, token in enumerate(script, 1):
            finish = "stop" if token in request.stop_tokens else None
            finish = finish or ("length" if count == limit else None)
            yield Token(token, finish)
            if finish:
                return
        if self.failure:
            yield Failure(self.failure)

    @staticmethod
    def _play(request, events, saw_cancel):
        for event in events:
            request.on_event(event)
        while not request.cancelled:
            saw_cancel.wait(0.005)
        saw_cancel.set()


def scripted_model(engine, template=TEMPLATE):
    return Model(
        engine,
        Tokenizer(BYTES.to_str(), {}),
        ChatTemplate(template, {}) if template else None,
        NAME,
        DEFAULTS,
        frozenset({BYTE_EOS}),
    )
