"""Combines separately trained models, and trains a list of quantile models."""

import dataclasses
from collections.abc import Sequence

from sklearn.frozen import FrozenEstimator

from jaxcp.data.columns import Columns
from jaxcp.data.frames import Table
from jaxcp.data.target_scale import TargetScale
from jaxcp.models.base import Model
from jaxcp.models.ensembles import QuantileEnsemble
from jaxcp.training.datasets import LabeledDataset
from jaxcp.training.trainers.base import TrainedModel, Trainer
from jaxcp.training.wrappers.input_encoder import InputEncoder, ModelWithEncoder
from jaxcp.training.wrappers.pipelines import fit_transformer, make_warp


def unify_members(
    members: Sequence[TrainedModel], trainer: Trainer, dataset: LabeledDataset
) -> tuple[InputEncoder, list[Model], TargetScale]:
    """Give `members` one encoder and one target scale."""
    options, wrapper, warp = trainer.options, trainer.components.target_wrapper, None
    if wrapper is not None and wrapper.transformer is None:  # Every fold has the same function.
        fit_transformer(wrapper, dataset.y)
        warp = make_warp(wrapper, dataset.y)
    scale = options.make_target_scale(dataset.y, warp)
    encoder, models = members[0].encoder, [member.model for member in members]
    if warp is not None:  # A member's warp table covers only the targets of its fold.
        scales = [dataclasses.replace(model.target_scale, transform=warp) for model in models]
        pairs = zip(models, scales, strict=True)
        models = [dataclasses.replace(model, target_scale=shared) for model, shared in pairs]
    warps_agree = warp is not None or all(model.target_scale.transform is None for model in models)
    if warps_agree and all(member.encoder == encoder for member in members):
        return encoder, models, scale
    # Each member then encodes the raw rows on the host, and the method receives the raw rows.
    columns = options.layout or Columns.from_table(dataset.X)
    features = columns.make_method_encoding() if options.needs_features else None
    encoder = InputEncoder(columns, (), features, normalizes_labels=False)
    return encoder, [_bind_encoder(member, scale) for member in members], scale


def _bind_encoder(member: TrainedModel, scale: TargetScale) -> Model:
    model = member.model
    external = ModelWithEncoder(member.encoder, model).to_external(scale)
    return QuantileEnsemble.from_members([external], scale) if model.has_quantiles else external


class QuantilesTrainer(Trainer):
    """For a list of models that together predict two or more quantiles."""

    def _fit(self, dataset: LabeledDataset, table: Table) -> None:
        for trainer in self._make_member_trainers(dataset):
            if trainer.components.frozen:
                raise ValueError("Only some of the quantile models are frozen. Freeze all or none.")
            trainer.fit(dataset, trainer.fit_steps(dataset))

    def convert(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        """Each member is verified by its own trainer."""
        return self._convert_model(dataset, table)

    def _export_model(self, dataset: LabeledDataset, table: Table) -> TrainedModel:
        members = [
            trainer.convert(dataset, trainer.components.apply_steps(dataset.X))
            for trainer in self._make_member_trainers(dataset)
        ]
        if self.options.is_classifier or sum(member.model.n_outputs for member in members) < 2:
            raise ValueError(
                "A list of estimators must predict two or more quantiles of a numeric target. "
                "Pass a single estimator, or models of a low and of a high quantile."
            )
        encoder, models, scale = unify_members(members, self, dataset)
        return TrainedModel(encoder, QuantileEnsemble.from_members(models, scale))

    def _make_member_trainers(self, dataset: LabeledDataset) -> list[Trainer]:
        components, layout = self.components, self._get_layouts(dataset, dataset.X)[0]
        if components.steps or components.target_wrapper is not None:
            raise ValueError("A list of quantile models cannot be wrapped. Wrap each of them.")
        options = self.options._replace(layout=layout, is_quantile=True)
        members = map(FrozenEstimator, components.final) if components.frozen else components.final
        return [self.make_trainer(member, options, dataset.y) for member in members]
