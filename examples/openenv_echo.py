"""Train on an OpenEnv environment that is served on this machine. It needs `pip install openenv`.

The environment is the one that `openenv init` writes. It echoes a message, and gives a longer message a higher reward.
`Echo` is the part to copy for another environment: it wraps OpenEnv's client for `environment_factory`.

SmolLM2 cannot call tools, so it first gets the templates and the warm-up of tool_agent.py, which must be beside this.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import create_fastapi_app
from tool_agent import RESPONSE_TEMPLATE, load_model, warm_up
from transformers import set_seed

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer

ROLLOUTS = 16
ANIMALS = ["ox", "cat", "wolf", "horse", "rabbit", "dolphin", "elephant", "butterfly", "salamander"]
PROMPT = [{"role": "user", "content": "Echo the name of an animal."}]


class Echo:
    """One session on the server. Each rollout gets an instance, and the trainer closes them all when it ends."""

    def __init__(self, url: str) -> None:
        self.client = GenericEnvClient(base_url=url).sync()

    def reset(self, **columns) -> None:
        self.client.reset()
        self.reward = 0.0

    def echo(self, message: str) -> str:
        """Send a message, and get it back.

        Args:
            message: The text to send.
        """
        result = self.client.step({"message": message})
        self.reward = result.reward
        return result.observation["echoed_message"]

    def get_reward(self) -> float:
        return self.reward

    def close(self) -> None:
        self.client.close()


def make_app(folder):
    """Have OpenEnv write its echo environment into a folder, and return a web app with a session for each rollout."""
    # With no PATH, the command does not find uv, and so does not go online to lock the environment's dependencies.
    command = [sys.executable, "-m", "openenv.cli", "init", "echo_env", "--output-dir", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"PATH": ""})
    sys.path.append(folder)
    echo = import_module("echo_env.server.echo_env_environment")
    return create_fastapi_app(echo.EchoEnvironment, echo.EchoAction, echo.EchoObservation, max_concurrent_envs=ROLLOUTS)


@contextmanager
def serve(app):
    """Serve a web app on a free loopback port, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def demonstration(animal):
    return [
        *PROMPT,
        {"role": "assistant", "content": f"echo(message: {animal})"},
        {"role": "tool", "content": animal},
        {"role": "assistant", "content": "Done."},
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=5, help="steps of GRPO")
    parser.add_argument("--warm-up-chats", type=int, default=60, help="random calls to learn a call's format from")
    parser.add_argument("--output-dir", default="openenv-echo")
    options = parser.parse_args()

    set_seed(options.seed)
    model, tokenizer = load_model(options.model)
    warm_up(model, tokenizer, [demonstration(random.choice(ANIMALS)) for _ in range(options.warm_up_chats)])

    config = GRPOConfig(
        options.output_dir,
        seed=options.seed,
        max_steps=options.steps,
        learning_rate=3e-4,
        per_device_train_batch_size=ROLLOUTS,
        num_generations=8,
        max_completion_length=48,
        max_tool_calling_iterations=1,
        response_template=RESPONSE_TEMPLATE,
        logging_steps=1,
        save_strategy="no",
    )
    with tempfile.TemporaryDirectory() as folder, serve(make_app(folder)) as url:
        trainer = GRPOTrainer(
            model,
            args=config,
            train_dataset=[{"prompt": PROMPT}] * 100,
            processing_class=tokenizer,
            environment_factory=partial(Echo, url),
        )
        trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
