"""How a history is shown, on the page and in the log."""

import re

from sparkfeat.workflow.training.report import curves_html, show_scores


def retrieval_epoch(epoch, loss, ndcg):
    ranks = {"validation_recall": 2 * ndcg, "validation_ndcg": ndcg, "validation_mrr": 0.0}
    return {"epoch": epoch, "train_rows": 9, "train_loss": 6.5, "validation_rows": 4, "validation_loss": loss, **ranks}


def test_a_line_keeps_the_digits_of_small_scores_and_leaves_out_a_missing_loss():
    assert show_scores(retrieval_epoch(1, None, 0.00025)) == (
        "train loss 6.5000, validation recall 0.000500, validation ndcg 0.000250, validation mrr 0.0000"
    )


def test_each_score_of_a_retriever_has_a_plot_with_a_point_for_each_value():
    history = [retrieval_epoch(1, None, 0.1), retrieval_epoch(2, 5.0, 0.3), retrieval_epoch(3, None, 0.2)]
    page = curves_html({"best_epoch": 2, "validation_ndcg": 0.3, "history": history})
    plots = re.findall("<h2>(.*?)</h2>(.*?)</svg>", page, re.S)
    assert {title: svg.count("<circle") for title, svg in plots} == {"loss": 4, "recall": 3, "ndcg": 3, "mrr": 3}
    assert "Kept epoch 2 of 3" in page
