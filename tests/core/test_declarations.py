from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import model_cards
from sightrank_pipelines.train import train
from tests.support.simulation import impressions, spec_for


def test_a_warm_start_can_stop_clicks_from_extending_a_history(workspace, tmp_path):
    def histories_after(day, **setting):
        log = impressions(4_000, seed=day, day=day)
        log["clicked"] = log["bought"] = log["ad"]
        history = {"side": "request", "type": "ads", "max_length": 5}
        spec = spec_for(tmp_path, log, features={"clicked": history, "bought": history | setting})
        trained = train(workspace, spec, warm_start=day > 0, promote=True)
        return Declarations(model_cards(workspace), trained.model).histories

    assert histories_after(0) == {"clicked": 5, "bought": 5}
    assert histories_after(1, add_clicks=False) == {"clicked": 5}
