from peft import LoraConfig, get_peft_model

from trainboost_kit.models.footprint import Footprint
from trainboost_kit.testing.models import tiny_model


def test_a_kept_footprint_follows_the_adapter_and_no_callers_change():
    for rank in (2, 4, 2, 8, 2):
        model = get_peft_model(tiny_model(), LoraConfig(r=rank, target_modules=["q_proj"]))
        footprint = Footprint.of_model(model.get_base_model())
        assert footprint.trained == model.get_nb_trainable_parameters()[0]
        footprint.trained = 0
