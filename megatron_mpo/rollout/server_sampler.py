"""Sample on a vLLM server, which gets the policy's weights before each round. Only rank 0 talks to it."""

from collections.abc import Callable, Sequence

from megatron_mpo.config.schema import WeightSyncConfig
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.client import SHORT_TIMEOUT, RequestFailed, ServedModel, Server
from megatron_mpo.rollout.sampler import Outcome, Play, PolicyWeights, Request, Sampled, Sampler, Sampling, one_turn
from megatron_mpo.rollout.server import PolicyGenerator
from megatron_mpo.rollout.vllm import REPLACED, ServerLost, ServerNeeds, Vllm, start_request
from megatron_mpo.rollout.weight_senders import AdapterSender, DiskSender, NcclSender, WeightSender, sync_mode

MOST_LOSSES = 3  # in a row, for the same requests, which may be what kills the server
_CAUSES = (
    "The server may compute in a lower precision than the run: see its --dtype, --quantization and --kv-cache-dtype. "
    "Rounding matters most with experts. Its config or its processor's settings may not be those of "
    "--pretrained-checkpoint. Or --server may be several servers behind one address, of which one gets the weights."
)
_ADAPTER_CAUSES = (
    " The server may also have loaded other weights than --pretrained-checkpoint, or have ignored a part of the "
    "adapter: its log says so, and --weight-sync-mode disk rules out both."
)


class ServerSampler(Sampler):
    """Responses count only if the server still has the weights' label when the last of them has arrived."""

    def __init__(
        self,
        server: Server,
        needs: ServerNeeds,
        policy: PolicyWeights,
        preprocessor: Preprocessor,
        world: World,
        options: WeightSyncConfig,
        save: str | None,
    ) -> None:
        self._needs, self._preprocessor, self._options = needs, preprocessor, options
        self._world, self._say = world, world.console.say
        self._mode = sync_mode(options.weight_sync_mode, needs.adapter, is_online=needs.is_online)
        self.likely_causes = _CAUSES + (_ADAPTER_CAUSES if self._mode == "adapter" else "")
        with world.sync_errors("Opening the client"):
            self._vllm = Vllm(server)
        if self._mode == "nccl":
            self._sender: WeightSender = NcclSender(policy, self._vllm, world)
        else:
            kind = AdapterSender if self._mode == "adapter" else DiskSender
            self._sender = kind(policy, self._vllm, world, options, save)
        self._version: int | None = None  # of the weights that the server has, if they are this run's
        self._latest: Callable[[int], Sampled] | None = None  # waits for the requests that were submitted last
        self._generator: PolicyGenerator | None = None
        world.watchdog.note("the wait for the server")
        self._model = start_request(world, self._connect)()

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, version: int, play: Play = one_turn
    ) -> Callable[[int], Sampled]:
        if self._latest:
            self._latest(version)
        losses, sampled = 0, None

        def recover(error: ServerLost) -> None:
            nonlocal losses
            self._version, losses = None, losses + 1
            if losses == MOST_LOSSES:
                raise UserError(f"The server was lost {losses} times over the same prompts. See its log. {error}")
            self._say(f"Warning: {error} It will be given the current weights, and its requests are repeated.")
            self._model = start_request(self._world, self._connect)()

        def start(version: int) -> Callable[[], Sampled]:
            while self._version != version:
                try:
                    self._update(version)
                except ServerLost as error:
                    recover(error)
            return start_request(self._world, lambda: Sampled(self._generate(requests, sampling, play), version))

        result = start(version)

        def wait(version: int) -> Sampled:
            nonlocal result, sampled
            while sampled is None:
                try:
                    sampled = result()
                except ServerLost as error:
                    recover(error)
                    result = start(version)
            return sampled

        self._latest = wait
        return wait

    def close(self) -> None:
        """Only rank 0 has anything to do. The run may be failing, so this is no collective, and raises nothing."""
        if not self._world.is_main:
            return
        url = self._vllm.server.url
        if self._generator:
            self._generator.close()
        if was_cut_off := self._vllm.may_be_paused:
            try:
                self._vllm.resume(timeout=SHORT_TIMEOUT)
            except RequestFailed as error:
                self._say(f"Warning: the server may still be paused. POST {self._vllm.url('/resume')}. {error}")
        try:
            self._sender.close()
        except (UserError, OSError) as error:
            self._say(f"Warning: the weights that were sent to the server could not be removed: {error}")
        self._vllm.close()
        if self._mode == "adapter":
            return
        if was_cut_off:
            self._say(f"Warning: an update was cut off, so {url} may hold a mixture of weights. Restart it.")
        elif self._version is not None:
            self._say(
                f"{url} keeps the weights of step {self._version}. Restart it before you use it for anything else."
            )

    def _connect(self) -> ServedModel:
        """On rank 0: wait for the server, and check that it suits the run."""
        vllm = self._vllm
        label = vllm.wait_until_up(self._options.server_wait_minutes, self._say)
        vllm.label = None
        model = vllm.served_model()
        try:
            faults = list(self._needs.faults(vllm.settings(), model, mode=self._mode))
        except (LookupError, TypeError, AttributeError) as error:
            faults = [f"Its /server_info is unlike that of vLLM 0.32, so its settings cannot be checked: {error!r}."]
        if self._mode == "adapter" and label.startswith(REPLACED):
            faults.append("An earlier run has replaced its weights, so it lacks the adapter's base. Restart it.")
        if faults:
            raise UserError(" ".join([f"{vllm.server.url} cannot serve this run.", *faults]))
        self._sender.connect(label)
        return model

    def _update(self, version: int) -> None:
        label = self._sender.new_label(version)
        self._sender.prepare(version)
        self._sender.request(lambda: self._vllm.begin_update(label))
        self._sender.send()
        self._sender.request(self._vllm.resume)
        self._version = version

    def _generate(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[Outcome]:
        """On rank 0, in a thread."""
        model = self._model.model_copy(update={"id": self._sender.adapter_name or self._model.id})
        generator = PolicyGenerator(self._vllm.server, model, self._preprocessor, sampling, say=self._say)
        self._generator = generator
        try:
            with self._vllm.noticing_loss():
                outcomes = play(generator, requests)
        finally:
            generator.close()
        self._vllm.confirm_label()
        return outcomes
