"""All that the adapters override or use of their frameworks beyond a documented interface.

A framework may drop such a name in any release. An override of it would then never be called, and
the job would go wrong in silence. So each adapter checks its names when it is imported.
"""

import dis
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

# For each module, or class in a module, its names.
ACCELERATE = {
    "accelerator:Accelerator": """
        _dataloaders backward check_trigger clip_grad_norm_ ddp_handler end_training free_memory
        gather gather_for_metrics join_uneven_inputs load_state no_sync parallelism_config
        prepare_data_loader prepare_model prepare_optimizer prepare_scheduler reduce save
        save_state skip_first_batches unscale_gradients unwrap_model
        split_between_processes _is_accelerate_prepared""",
    "data_loader": "skip_first_batches",
    "scheduler:AcceleratedScheduler": "split_batches step",
    "state:AcceleratorState": "_reset_state",
    "state:GradientState": "_add_dataloader _remove_dataloader plugin_kwargs",
    "state:PartialState": "_shared_state",
    "utils.operations": "_gpu_gather _gpu_gather_object",
}
TRANSFORMERS = {
    "trainer:Trainer": """
        _build_accelerator_args _get_eval_sampler _get_num_items_in_batch _get_train_sampler
        _load_optimizer_and_scheduler _loss_shifts_labels _save_optimizer_and_scheduler
        _track_num_input_tokens
        compute_loss create_accelerator_and_postprocess evaluation_loop floating_point_ops
        gather_function get_batch_samples get_eval_dataloader get_resumed_dataloader
        get_test_dataloader get_train_dataloader prediction_step save_model train training_step""",
    "training_args:TrainingArguments": """
        _setup_devices average_tokens_across_devices ddp_timeout train_sampling_strategy""",
}
LIGHTNING = {
    "loops.evaluation_loop:_EvaluationLoop": "_evaluation_step _results",
    "loops.fit_loop:_FitLoop": """
        _combined_loader _combined_loader_states_to_load _data_fetcher
        _load_combined_loader_states _should_accumulate""",
    "loops.optimization.automatic:_AutomaticOptimization": "run",
    "loops.prediction_loop:_PredictionLoop": "_get_batch_indices _predict_step _predictions",
    "loops.training_epoch_loop:_TrainingEpochLoop": "_results",
    "plugins.precision.precision:Precision": "clip_grad_by_norm convert_input",
    "strategies.ddp:DDPStrategy": """
        _ddp_kwargs _optimizers _process_group_backend _timeout all_gather backward configure_ddp
        load_optimizer_state_dict on_train_batch_start optimizer_step
        process_dataloader reduce save_checkpoint set_world_ranks setup setup_distributed
        setup_environment teardown test_step training_step validation_step""",
    "trainer.call": "_call_lightning_module_hook",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": """
        _restore_modules_and_callbacks""",
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": "_callback_metrics",
    "trainer.connectors.logger_connector.result:_ResultCollection": "log",
    "trainer.trainer:Trainer": """
        _accelerator_connector _checkpoint_connector _logger_connector _results
        _run_sanity_check""",
    "utilities.combined_loader:CombinedLoader": "_load_state_dicts",
}


def require(package: str, names: dict[str, str], extra: str) -> None:
    """`extra` is the one of allstep's that installs a version with all of these."""
    if missing := [*_missing(package, names)]:
        top = importlib.import_module(package.partition(".")[0])
        raise ImportError(
            f"allstep does not work with {top.__name__} {top.__version__}, which lacks "
            f"{', '.join(missing)}: pip install 'allstep[{extra}]' brings the tested version"
        )


def _missing(package: str, names: dict[str, str]) -> Iterator[str]:
    for path, listed in names.items():
        module, _, kind = path.partition(":")
        try:
            owner = importlib.import_module(f"{package}.{module}")
            owner = getattr(owner, kind) if kind else owner
        except (ImportError, AttributeError):
            yield path
            continue
        yield from (f"{kind or module}.{it}" for it in listed.split() if not _has(owner, it))


def _has(owner: Any, name: str) -> bool:
    """An instance's attribute shows only in a method that sets it."""
    if hasattr(owner, name) or name in getattr(owner, "__annotations__", ()):
        return True
    methods = (each for base in getattr(owner, "__mro__", ()) for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    codes = (getattr(function, "__code__", None) for function in functions)
    return any(
        (instruction.opname, instruction.argval) == ("STORE_ATTR", name)
        for code in codes
        if code and name in code.co_names
        for instruction in dis.get_instructions(code)
    )
