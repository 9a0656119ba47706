"""Write the table that `shapens score` reads. Any language can write the same.

python write_predictions.py predictions.csv
shapens score predictions.csv --target diagnosis --positive malignant
"""

import sys

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

data = load_breast_cancer()
X, X_held_out, y, y_held_out = train_test_split(
    data.data, data.target_names[data.target], test_size=0.6, random_state=0
)
models = {
    "discriminant": LinearDiscriminantAnalysis(),
    "naive Bayes": GaussianNB(),
    "small tree": DecisionTreeClassifier(min_samples_leaf=20, random_state=0),
    "base rate": DummyClassifier(),
}

# The rows must be ones that no model was trained on.
table = pd.DataFrame({"diagnosis": y_held_out})
for name, model in models.items():
    model.fit(X, y)
    table[name] = model.predict_proba(X_held_out)[:, list(model.classes_).index("malignant")]
table.to_csv(sys.argv[1], index=False)
