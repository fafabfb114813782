"""`predict` says when its bags are unlike the training bags, or are among them."""


def test_predict_names_another_unit_and_counts_the_bags_that_it_has_seen(command, table, tmp_path, capsys):
    command("train", "dataset=file", "dataset.path=bags.csv", "learner=milr", "cv.folds=2", "hydra.run.dir=trained")

    def said_of(frame):
        capsys.readouterr()
        frame.to_csv(tmp_path / "new.csv", index=False)
        command("predict", "dataset=file", "dataset.path=new.csv", "model=trained/model.safetensors")
        return "".join(capsys.readouterr())

    of_old_bags = said_of(table[table.bag.str.startswith("m")])
    assert of_old_bags.count("has seen 20 of these 20 bags") == 1
    assert "unlike" not in of_old_bags
    in_cents = said_of(table.assign(q=100 * table.q))
    assert in_cents.count("feature 'q' has values far outside") == 1
    assert "has seen" not in in_cents
