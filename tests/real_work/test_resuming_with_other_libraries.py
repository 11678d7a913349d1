"""Loaders, counters and schedulers of other packages, under `AutoResume`."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.ops import MultiScaleRoIAlign

import ignite_tb_ext as tb
from ignite_tb_ext._torch.nested import tensors_in
from tests.real_work.test_own_hooks import HiddenStates
from tests.support import Kill, assert_identical, batches, joined, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")
DATA = TensorDataset(*joined(batches()))


def trained(make, folder=None, crash_at=0):
    torch.manual_seed(0)
    trainer, model, data = make()
    if folder:
        tb.AutoResume(folder, every=1).attach(trainer)

    @trainer.on(Events.ITERATION_STARTED)
    def crash():
        if trainer.state.iteration == crash_at:
            raise Kill

    with contextlib.suppress(Kill):
        trainer.run(data, max_epochs=3)
    return model.state_dict(), trainer.state.iteration


def plain(data, model=None):
    model = model or mlp()
    return tb.create_trainer(model, sgd(model), F.cross_entropy), model, data


def monais_random_transforms():
    transforms = pytest.importorskip("monai.transforms")
    noise = transforms.Compose([transforms.RandGaussianNoise(1)]).set_random_state(3)

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return torch.as_tensor(self.noise(x)).as_subclass(torch.Tensor), y

    (data := Noisy(*DATA.tensors)).noise = noise
    return plain(DataLoader(data, 8))


def a_hugging_face_stream():
    rows = dict(zip("xy", DATA.tensors, strict=True))
    stream = pytest.importorskip("datasets").Dataset.from_dict(rows).to_iterable_dataset()

    def collate(samples):
        return list(default_collate(samples).values())

    # Ignite's own trainer does not call `set_epoch`, which would hide the fault.
    trainer = create_supervised_trainer(model := mlp(), sgd(model), F.cross_entropy)
    return trainer, model, StatefulDataLoader(stream.with_format("torch"), 8, collate_fn=collate)


def accelerates_accumulation():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer = accelerator.prepare(model := mlp(), sgd(model))

    def step(engine, batch):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(batch[0]), batch[1]))
            optimizer.step()
            optimizer.zero_grad()

    return Engine(step), model, batches()


def adafactors_own_schedule():
    optimization = pytest.importorskip("transformers.optimization")
    optimizer = optimization.Adafactor((model := mlp()).parameters())
    scheduler = optimization.AdafactorSchedule(optimizer)
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    return trainer, model, batches()


def a_detectors_pooling():
    def pool(module, inputs):
        module.pool({"0": torch.ones(1, 1, 4, 4)}, [torch.tensor([[0.0, 0, 2, 2]])], [(4, 4)])

    model = nn.Sequential(mlp())
    model[0][0].pool = MultiScaleRoIAlign(["0"], 1, 1)
    model[0][0].register_forward_pre_hook(pool)
    return plain(batches(), model)


def hooks_that_transformers_registers_once():
    model, tokens = HiddenStates(), torch.randint(20, (6, 4, 5))
    return plain([(x, x[:, 0] % 3) for x in tokens], model)


def a_recurrent_layer_with_a_parametrization():
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    return plain(batches(), nn.utils.parametrizations.orthogonal(Reader(4, 3), "weight_hh_l0"))


def accelerates_stateful_loader(**options):
    accelerate = pytest.importorskip("accelerate")
    options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
    return plain(accelerator.prepare(DataLoader(DATA, 8, shuffle=True)))


def a_loader_whose_state_has_been_read():
    (loader := StatefulDataLoader(DATA, 8, shuffle=True)).state_dict()
    return plain(loader)


def torchdatas_nodes():
    samples = nodes.MapStyleWrapper(DATA, RandomSampler(DATA, generator=torch.Generator()))
    return plain(nodes.Loader(nodes.Mapper(nodes.Batcher(samples, 8), default_collate)))


STATEFUL = [accelerates_stateful_loader, a_loader_whose_state_has_been_read, torchdatas_nodes]


@pytest.mark.parametrize(
    "make",
    [
        monais_random_transforms,
        a_hugging_face_stream,
        accelerates_accumulation,
        adafactors_own_schedule,
        a_detectors_pooling,
        hooks_that_transformers_registers_once,
        a_recurrent_layer_with_a_parametrization,
        *STATEFUL,
    ],
)
@pytest.mark.parametrize("crash_at", [3, len(batches()) + 1, 9])
def test_a_resumed_run_is_the_one_without_checkpoints(make, crash_at, tmp_path):
    trained(make, tmp_path, crash_at)
    assert_identical(trained(make, tmp_path), trained(make))


def test_a_data_set_with_a_thread_is_left_alone_and_named(tmp_path):
    def make():
        (data := TensorDataset(*DATA.tensors)).filler = threading.Thread()
        return plain(DataLoader(data, 8))

    trained(make, tmp_path, 3)
    with pytest.warns(UserWarning, match="a thread of the data set's own"):
        trained(make, tmp_path)


@pytest.mark.parametrize("make", STATEFUL)
def test_a_dry_run_leaves_a_stateful_loader_its_order(make):
    def after_a_sweep():
        trainer, model, data = make()
        tb.lr_find(trainer, data, end_lr=0.1, steps=8)
        return trainer, model, data

    assert_identical(trained(after_a_sweep), trained(make))


def test_a_stateful_loader_does_not_lose_its_order_in_silence(tmp_path):
    def make():
        return accelerates_stateful_loader(use_seedable_sampler=True)

    trained(make, tmp_path, 9)
    with pytest.warns(UserWarning, match="another batch than before"):
        trained(make, tmp_path)


def kornias_augmentation():
    parts = pytest.importorskip("kornia.augmentation")
    augment = parts.AugmentationSequential(parts.RandomHorizontalFlip(), parts.RandomAffine(10.0))
    model = nn.Sequential(augment, nn.Flatten(), nn.Linear(48, 3))
    return plain([(x, torch.arange(8) % 3) for x in torch.rand(4, 8, 3, 4, 4)], model)


def a_gaussian_process():
    gp = pytest.importorskip("gpytorch")

    class Process(gp.models.ApproximateGP):
        def __init__(self):
            values = gp.variational.CholeskyVariationalDistribution(6)
            super().__init__(gp.variational.VariationalStrategy(self, torch.randn(6, 4), values))
            self.mean, self.kernel = gp.means.ConstantMean(), gp.kernels.RBFKernel()

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    elbo = gp.mlls.VariationalELBO(gp.likelihoods.GaussianLikelihood(), model := Process(), 32)
    trainer = tb.create_trainer(model, sgd(elbo), lambda output, y: -elbo(output, y.float()))
    return trainer, model, batches()


@pytest.mark.parametrize("make", [kornias_augmentation, a_gaussian_process])
def test_a_packages_cache_is_not_missed(make, tmp_path):
    trained(make, tmp_path, crash_at=6)
    assert_identical(trained(make, tmp_path), trained(make))


def test_kornias_last_pictures_are_in_no_checkpoint(tmp_path):
    trained(kornias_augmentation, tmp_path)
    shapes = [x.shape for file in tmp_path.glob("*.pt") for x in tensors_in(torch.load(file))]
    assert (3, 48) in shapes
    assert (8, 3, 4, 4) not in shapes


def test_a_gaussian_process_has_an_average():
    trainer, model, data = a_gaussian_process()
    (average := tb.EMA(0)).attach(trainer)
    trainer.run(data)
    x = data[0][0]
    torch.testing.assert_close(average.model(x).mean, model.eval()(x).mean)


def test_a_dry_run_leaves_the_shuffling_of_webdataset_alone(tmp_path):
    webdataset, shard = pytest.importorskip("webdataset"), str(tmp_path / "0.tar")
    with webdataset.TarWriter(shard) as writer:
        for key, (x, y) in enumerate(DATA):
            writer.write({"__key__": str(key), "npy": x.numpy(), "cls": int(y)})

    def make(is_tried):
        rows = webdataset.WebDataset(shard, shardshuffle=False).compose(webdataset.detshuffle(20))
        trainer, model, data = plain(DataLoader(rows.decode().to_tuple("npy", "cls"), 8))
        if is_tried:
            tb.lr_find(trainer, data, steps=5)
        return trainer, model, data

    assert_identical(trained(lambda: make(True)), trained(lambda: make(False)))
