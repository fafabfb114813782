"""`predict` says when its bags are unlike the training bags, or are among them."""

import milgpu


def test_predict_names_another_unit_and_counts_the_bags_that_it_has_seen(command, table, tmp_path, capsys):
    data = milgpu.read(tmp_path / "bags.csv")
    milgpu.save(milgpu.learners.MILR().fit(data.bags, data.labels), tmp_path / "model.safetensors")

    def said_of(frame):
        capsys.readouterr()
        frame.to_csv(tmp_path / "new.csv", index=False)
        command("predict", "dataset=file", "dataset.path=new.csv", "model=model.safetensors")
        return "".join(capsys.readouterr())

    of_old_bags = said_of(table[table.bag.str.startswith("m")])
    assert of_old_bags.count("has seen 20 of these 20 bags") == 1
    assert "unlike" not in of_old_bags
    in_cents = said_of(table.assign(q=100 * table.q))
    assert in_cents.count("feature 'q' has values far outside") == 1
    assert "has seen" not in in_cents
