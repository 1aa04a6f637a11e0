"""TLP: transductive linear probing of a contrastively pretrained encoder."""

from gfsl.config import MethodConfig
from gfsl.models.cgfl import PRETRAINING_VALUES_FOR_GRAPHS, ContrastiveConfig
from gfsl.nn.gnn import GnnEncoderConfig, define_gnn_method
from gfsl.nn.heads import LinearProbeConfig
from gfsl.training.learners import NoTrainingConfig

METHODS = {
    "tlp": define_gnn_method(
        "contrastive pretraining, linear probe",
        MethodConfig(
            GnnEncoderConfig(hidden=128),
            NoTrainingConfig(),
            LinearProbeConfig(unit_length=True),
            ContrastiveConfig(distill=False),
        ),
        **PRETRAINING_VALUES_FOR_GRAPHS,
    ),
}
