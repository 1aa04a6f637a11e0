from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gfsl.data.episodes import EpisodeSampler, EpisodeSource
from gfsl.data.splits import Phase, build_class_pool, get_phase_items, split_classes
from gfsl.errors import InputError
from tests.helpers.synthetic_data import create_graph_dataset, create_node_dataset, create_run

DATASET = create_node_dataset((20,) * 10)


def get_evaluation_episodes(dataset, runs, phase):
    streams, stream_indices = EpisodeSource(dataset).get_evaluation_episodes(runs, phase)
    return streams[stream_indices]


def test_split_1234_of_seven_classes_is_the_published_one():
    dataset = replace(create_node_dataset((5,) * 7), published_split_sizes=(3, 2, 2))
    assert split_classes(dataset, 1234) == ([1, 2, 5], [4, 0], [3, 6])


@given(classes=st.integers(3, 20), split=st.integers(0, 9999))
def test_validation_and_test_each_get_a_third_of_classes(classes, split):
    training, validation, test = split_classes(create_node_dataset((2,) * classes), split)
    assert sorted(training + validation + test) == list(range(classes))
    assert len(validation) == len(test) == classes // 3


def test_unlabelled_nodes_and_label_gaps_create_no_classes():
    labels = np.where(DATASET.labels == 0, -1, DATASET.labels * 5)
    assert list(replace(DATASET, labels=labels).members) == list(range(5, 50, 5))


@given(
    way=st.integers(2, 3),
    shot=st.integers(1, 10),
    split=st.integers(0, 99),
    seed=st.integers(0, 99),
    phase=st.sampled_from(Phase),
)
def test_episodes_have_distinct_nodes_from_classes_of_their_phase(way, shot, split, seed, phase):
    episodes = EpisodeSampler(DATASET, create_run("grace", way, shot, split, seed), phase).draw(5)
    assert episodes.items.shape == (5, way, shot + 10) and episodes.valid_mask.all()
    for nodes in episodes.items:
        labels = DATASET.labels[nodes]
        assert len(np.unique(nodes)) == nodes.size
        assert (labels == labels[:, :1]).all() and len(set(labels[:, 0])) == way
        assert set(labels[:, 0]) <= set(split_classes(DATASET, split)[phase])


def test_episodes_depend_on_seed_but_not_on_method():
    runs = [create_run("grace"), create_run("cgfl", label_rate=0.5), create_run("grace", seed=1)]
    grace, cgfl, other = (get_evaluation_episodes(DATASET, [run], Phase.TEST).items for run in runs)
    assert grace.shape == (1, 100, 2, 13)
    assert (grace == cgfl).all() and (grace != other).any()


def test_episode_sequence_is_independent_of_draw_sizes():
    first_sampler, second_sampler = (
        EpisodeSampler(DATASET, create_run("grace"), Phase.TRAINING) for _ in range(2)
    )
    assert (
        first_sampler.draw(5).items
        == np.concatenate([second_sampler.draw(n).items for n in (1, 4)])
    ).all()


@pytest.mark.parametrize("phase", Phase)
def test_small_classes_are_padded_or_excluded(phase):
    tiny, small, *_ = split_classes(create_node_dataset((1,) * 12), 0)[phase]
    dataset = create_node_dataset([{tiny: 3, small: 5}.get(label, 20) for label in range(12)])
    excluded = build_class_pool(dataset, create_run("grace"), phase).excluded_classes
    assert excluded == (sorted([tiny, small]) if phase is Phase.TEST else [tiny])
    episodes = EpisodeSampler(dataset, create_run("grace"), phase).draw(30)
    labels = dataset.labels[episodes.items[..., 0]]
    assert not np.isin(labels, excluded).any()
    assert (episodes.valid_mask.sum(-1) == np.where(labels == small, 5, 13)).all()


def test_label_rate_selects_nested_subsets():
    def draw_items(rate):
        sampler = EpisodeSampler(DATASET, create_run("grace", label_rate=rate), Phase.TRAINING)
        return set(sampler.draw(200).items.ravel())

    assert [len(draw_items(rate)) for rate in (0.25, 0.5, 1)] == [20, 40, 80]
    assert draw_items(0.25) < draw_items(0.5)


def test_too_few_classes_raise_input_error():
    with pytest.raises(InputError, match=r"only 3 validation classes$"):
        build_class_pool(DATASET, create_run("grace", way=4), Phase.VALIDATION)
    with pytest.raises(InputError, match="only 0 test classes with the 21 labelled nodes"):
        build_class_pool(DATASET, create_run("grace", shot=11), Phase.TEST)


PUBLISHED = replace(create_graph_dataset((50,) * 6), published_split=([5, 0, 2, 3], [], [4, 1]))


def test_published_split_is_default_and_sets_split_sizes():
    assert split_classes(PUBLISHED, 1234) == PUBLISHED.published_split
    others = [split_classes(PUBLISHED, split) for split in range(5)]
    assert {tuple(map(len, split)) for split in others} == {(4, 0, 2)}
    assert len({frozenset(split[2]) for split in others}) > 1


@given(split=st.sampled_from([1234, 0, 7]), shot=st.integers(1, 20), seed=st.integers(0, 9))
def test_held_out_validation_graphs_are_disjoint_from_training(split, shot, seed):
    run = create_run("cgfl", 2, shot, split, seed, "graphs")
    training, validation, test = (get_phase_items(PUBLISHED, run, phase) for phase in Phase)
    assert sorted([*training, *validation, *test]) == list(range(300))
    classes = split_classes(PUBLISHED, split)[0]
    assert np.bincount(PUBLISHED.labels[validation])[classes].tolist() == [max(10, shot + 5)] * 4
    for phase, allowed in zip(Phase, (training, validation, test), strict=True):
        assert np.isin(EpisodeSampler(PUBLISHED, run, phase).draw(9).items, allowed).all()


@given(seed=st.integers(0, 99), phase=st.sampled_from([Phase.VALIDATION, Phase.TEST]))
def test_query_imbalance_masks_the_same_episodes(seed, phase):
    runs = [create_run("grace", 3, seed=seed, query_imbalance=ratio) for ratio in (1, 4, 10)]
    episodes = get_evaluation_episodes(DATASET, runs, phase)
    assert episodes.valid_mask[..., :3].all()
    assert (episodes.items == episodes.items[0])[episodes.valid_mask].all()
    sizes = episodes.valid_mask[..., 3:].sum(-1)
    assert (np.sort(sizes) == np.array([[10, 10, 10], [2, 5, 10], [1, 3, 10]])[:, None]).all()
    assert np.bincount(sizes[2].argmax(-1)).min() > 12  # The largest class has no fixed index.


SOURCE_RUNS = [
    create_run("grace"),
    create_run("cgfl"),  # The same stream as the first run.
    create_run("grace", seed=1),
    create_run("grace", split=2),
    create_run("grace", label_rate=0.5),
]
requests = st.tuples(
    st.lists(st.integers(0, len(SOURCE_RUNS) - 1), min_size=1, max_size=5),
    st.sampled_from(Phase),
    st.integers(0, 12),
    st.integers(1, 6),
)


@given(requests=st.lists(requests, min_size=1, max_size=6))
def test_episode_source_equals_sampler_in_any_request_order(requests):
    source = EpisodeSource(DATASET)
    for run_indices, phase, start, count in requests:
        runs = [SOURCE_RUNS[index] for index in run_indices]
        streams, stream_indices = source.get_episodes(runs, phase, start, count)
        for run, stream_index in zip(runs, stream_indices, strict=True):
            expected = EpisodeSampler(DATASET, run, phase).draw(start + count)[start:]
            np.testing.assert_equal(vars(streams[stream_index]), vars(expected))


def test_runs_with_equal_episodes_share_a_stream():
    episodes = EpisodeSource(DATASET).get_episodes(SOURCE_RUNS, Phase.TRAINING, 0, 2)
    assert episodes.stream_indices.tolist() == [0, 0, 1, 2, 3]
