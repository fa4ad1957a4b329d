"""A replica's dealings with hooks, wrappers, generators and first attempts."""

import allstep
import pytest
import torch
from support.twins import MODES, Net, Twins, batch
from torch import nn


def test_post_accumulate_hooks_see_the_global_gradient(group):
    twins = Twins(group, "stock")

    def step_in_backward(parameter):
        parameter.sub_(0.1 * parameter.grad)
        parameter.grad = None

    for parameter in [*twins.model.parameters(), *twins.twin.parameters()]:
        parameter.register_post_accumulate_grad_hook(step_in_backward)
    for _ in range(4):
        twins.backward()
    twins.assert_same()


@pytest.mark.parametrize("form", ["loss", "terms"])
def test_a_retained_graph_serves_a_second_backward(group, form):
    twins = Twins(group, "stock")
    x = twins.share()
    loss = twins.model(x)
    arguments = (loss, len(x)) if form == "loss" else ([(loss, len(x))],)
    twins.replica.backward(*arguments, retain_graph=True)
    twins.replica.backward(*arguments)
    (2 * twins.twin(batch(0, group.device))).backward()
    ours, theirs = twins.both(lambda net: net.body.weight.grad.cpu())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_what_the_user_kept_of_the_weights_stays_live(group, mode):
    twins = Twins(group, mode)
    early = twins.model.body.weight.data
    twins.train(1)
    late = twins.model.state_dict()["head.weight"]
    array = twins.model.rare.bias.detach().numpy() if group.device.type == "cpu" else None
    twins.model.rare.weight.requires_grad_(True)
    twins.train(4)
    twins.assert_same()
    assert early.equal(twins.model.body.weight) and late.equal(twins.model.head.weight)
    assert array is None or (array == twins.model.rare.bias.detach().numpy()).all()


@pytest.mark.parametrize("mode", MODES)
def test_gradients_outlast_the_update_and_zero_grad_may_follow_begin_step(group, mode):
    twins = Twins(group, mode)
    for _ in range(3):
        x = twins.share()
        twins.replica.begin_step(len(x), 1)
        twins.both(nn.Module.zero_grad)
        twins.backward()
        twins.update()
        ours, theirs = twins.both(lambda net: [p.grad is None for p in net.parameters()])
        assert ours == theirs
    twins.assert_same()


def test_an_optimizer_made_for_a_new_head_gives_it_rank_zeros_values(group):
    twins = Twins(group, "on")
    twins.train(2)
    twins.model.head = nn.Linear(9, 3).double().to(group.device)
    twins.make_optimizers()
    twins.twin.head.load_state_dict(twins.model.head.state_dict())
    twins.train(4)
    twins.assert_same()


def test_a_half_precision_loss_does_not_round_its_share(group):
    model = nn.Linear(1, 1, bias=False)
    replica = allstep.Replica(group, model)
    slope, weight = group.rank + 1, 3 * group.rank + 2
    replica.backward((model.weight * slope).sum().bfloat16(), weight)
    pairs = [(rank + 1, 3 * rank + 2) for rank in range(group.size)]
    expected = sum(s * w for s, w in pairs) / sum(w for _, w in pairs)
    assert model.weight.grad.item() == pytest.approx(expected, rel=1e-6)


def test_a_loss_that_reaches_no_parameter_draws_one_warning(group, capfd):
    twins = Twins(group, "stock")
    for _ in range(6):
        twins.replica.backward(twins.model(twins.share()).detach(), 1)
    assert capfd.readouterr().err.count("reached no parameter") == (group.rank == 0)


def draws(group, seed, later_seed=None, **options):
    torch.manual_seed(seed)
    replica = allstep.Replica(group, nn.Linear(1, 1), **options)
    if later_seed is not None:
        torch.manual_seed(later_seed)
    numbers = []
    torch.rand(())  # The ranks draw alike until a step has drawn.
    for _ in range(3):
        replica.skip()
        numbers += [torch.rand(()).item(), torch.rand((), device=group.device).item()]
    assert torch.initial_seed() == (seed if later_seed is None else later_seed)
    return allstep.gather(group, numbers)


def test_the_seed_stays_the_users_and_a_later_one_is_honoured(group):
    assert len(set(draws(group, 1))) == 6 * group.size
    assert draws(group, 1) == draws(group, 1) != draws(group, 2)
    assert draws(group, 1, later_seed=5) == draws(group, 2, later_seed=5) != draws(group, 1, 6)
    assert len(set(draws(group, 1, later_seed=5))) == 6 * group.size
    torch.manual_seed(1)
    nn.Linear(1, 1)
    first = torch.rand(2)[1].item()
    assert draws(group, 1, reseed=False)[::6] == [first] * group.size


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_stock_optimizer_draws_the_same_numbers_on_all_ranks(group, with_closure):
    class Noisy(torch.optim.Optimizer):
        def step(self, closure=None):
            if closure:
                closure()
            for parameter in self.param_groups[0]["params"]:
                noise.append(torch.randn_like(parameter))
                parameter.data.add_(noise[-1])

    noise, own = [], []
    model = nn.Linear(2, 1, bias=False)
    replica = allstep.Replica(group, model)
    optimizer = Noisy(model.parameters(), {})

    def backward():
        own.append(torch.rand(()).item())
        replica.backward(model.weight.sum(), 1)

    for _ in range(4):
        optimizer.step(backward) if with_closure else (backward(), optimizer.step())
    everyones = group.all_gather(torch.stack(noise)).cpu()
    assert (everyones == everyones[0]).all() and len(everyones[0].unique()) == 8
    assert len(set(allstep.gather(group, own[1:]))) == 3 * group.size


def test_natural_forms_are_accepted(group):
    model = Net()
    replica = allstep.Replica(group, model)
    assert allstep.AdamW(model.parameters(), lr=0.5, fused=True).param_groups[0]["lr"] == 0.5
    assert allstep.SGD([{"params": model.parameters()}], 0.25).param_groups[0]["lr"] == 0.25
    assert allstep.SGD(replica, 0.125).param_groups[0]["lr"] == 0.125
    x = batch(0, group.device)
    replica.begin_step(14, 2)
    for _ in range(2):
        replica.backward(replica(x), 7)
    assert replica.last_step.weights == [14 * group.size]
    assert replica.eval() is model and not model.training


def test_a_groups_decoupled_weight_decay_is_honoured(group):
    twins = Twins(group, "on")
    options = {"weight_decay": 0.5, "decoupled_weight_decay": True}
    twins.optimizer = allstep.Adam(twins.replica, [{"params": twins.model.parameters(), **options}])
    twins.plain = torch.optim.Adam([{"params": twins.twin.parameters(), **options}])
    twins.train(3)
    twins.assert_same()
    twins.optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize"):
        twins.train(1)


def test_first_attempts_are_told_what_to_do(group):
    model = nn.Embedding(5, 2, sparse=True)
    with pytest.raises(allstep.Error, match=r"allstep.Replica\(group, model\)"):
        allstep.AdamW(model.parameters())
    with pytest.raises(TypeError, match="the group and then the model"):
        allstep.Replica(model)
    with pytest.raises(TypeError, match="needs no flag"):
        allstep.Replica(group, model, find_unused_parameters=True)
    with pytest.raises(allstep.Error, match="weight of a lazy module"):
        allstep.Replica(group, nn.LazyLinear(2))
    replica = allstep.Replica(group, model)
    loss = model(torch.tensor([1], device=group.device)).sum()
    with pytest.raises(TypeError, match="takes a loss"):
        replica.backward(loss.item())
    with pytest.raises(AttributeError, match="begin_step"):
        replica.no_sync()
    with pytest.raises(TypeError, match="only the limit"):
        replica.clip_grad_norm(model.parameters(), 1.0)


@pytest.mark.several_ranks
def test_continue_in_place_of_skip_is_explained(group):
    own = allstep.Group.from_environment()
    replica = allstep.Replica(own, nn.Linear(1, 1))
    with pytest.raises(allstep.MismatchError, match="`continue`" if own.rank else "of a step"):
        replica.skip() if own.rank else own.barrier()
