from own_tasks import arteries_and_veins


def test_arteries_and_veins_are_both_learned_and_painted_through_the_server(tmp_path):
    result = arteries_and_veins(tmp_path, minutes=0.7)
    assert "now served" in result["run"]
    assert min(result["artery"], result["vein"]) > 0.6
    assert result["turned_by_a_click"] > 1
