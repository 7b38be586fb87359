from shoal.trainer.tasks import Classification, LanguageModel
from shoal.trainer.worker.lightning_module import loss_method


class WithMetrics(LanguageModel):
    def metrics(self, output, target):
        return {}


class OwnLoss(LanguageModel):
    def loss(self, output, target):
        total, count = super().loss(output, target)
        return 2 * total, count


def test_the_lean_loss_is_inherited_unless_the_loss_is_overridden():
    patched = LanguageModel()
    patched.loss = OwnLoss().loss
    tasks = [LanguageModel(), WithMetrics(), OwnLoss(), patched, Classification()]
    assert list(map(loss_method, tasks)) == ["lean_loss"] * 2 + ["loss"] * 3
