def totals(rows, rates=None):
    rate = 1 if rates is None else rates.rate.iloc[0]
    return {"store": rows.store.iloc[0], "total": round(rows.score.sum() * rate, 3)}


def doubled(rows):
    return rows.assign(score=rows.score * 2)[["id", "score"]]
