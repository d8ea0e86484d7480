"""How `fit` reads its data, so that a resumed run can go on from the same place."""
