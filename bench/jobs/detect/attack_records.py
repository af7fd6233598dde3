"""The rows of images.csv: the outcome of each attack per image and model."""

from collections.abc import Collection, Iterator

from bench.jobs.detect.dataset import DetectionDataset
from bench.jobs.detect.outputs import AttackOutputs
from bench.pipeline.audit import measure_distance
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.results.detection_records import AttackRecord


def iter_attack_records(
    dataset: DetectionDataset,
    attack: AttackOutputs,
    attacked_splits: Collection[str],
    inputs: JobInputs,
    prediction_cache: PredictionCache,
) -> Iterator[AttackRecord]:
    """Yield a record of `attack` per image of `dataset`, for the classifier and each victim."""
    adversarial_indices = {clean: index for index, clean in enumerate(attack.samples)}
    distances = [
        measure_distance(sample.read(), dataset.samples[clean_index].read()).l2
        for clean_index, sample in attack.samples.items()
    ]
    classifier = inputs.sources[0]
    predictions = {
        classifier: (
            dataset.predictions.tolist(),
            attack.adversarial.predictions[list(attack.samples)].astype(int).tolist(),
        )
    }
    for victim in inputs.victims:
        if victim is not classifier:
            predictions[victim] = (
                prediction_cache.predict_classes(victim, inputs.samples),
                prediction_cache.predict_classes(victim, attack.cache.list_samples()),
            )
    for model, (clean_predictions, adversarial_predictions) in predictions.items():
        is_white_box = model.shares_weights(attack.cache.cell.source)
        rows = zip(dataset.samples, inputs.get_labels(model) or (), clean_predictions, strict=True)
        for clean_index, (sample, label, clean_prediction) in enumerate(rows):
            fields = attack.name, model.name, is_white_box, sample.name, label, clean_prediction
            if (index := adversarial_indices.get(clean_index)) is None:
                skipped = dataset.splits[clean_index] not in attacked_splits
                yield AttackRecord(*fields, clean_prediction, source=attack.source, skipped=skipped)
                continue
            metadata = attack.cache.metadata[index]
            assert metadata
            yield AttackRecord(
                *fields,
                adversarial_predictions[index],
                file=attack.cache.file(index),
                l2=distances[index],
                linf_levels=metadata.linf_levels,
                gradients=metadata.gradients,
                seconds=metadata.seconds,
                dead_gradient=metadata.dead_gradient,
                source=attack.source,
            )
