//! Attaches a volume when the reconciler asks, and detaches it once the node is clear of it.

use mountwarden_core::Reconciler;

use crate::{
    handle::AttachRequest,
    provisioner::{Finished, Provisioner},
    store::Key,
};

impl Provisioner {
    pub(crate) fn attach(&mut self, AttachRequest { spec, secret, reply }: AttachRequest) {
        let (task, mut record) =
            (self.task(&spec.id.driver), self.records.attachments.get(&spec.id).cloned());
        self.spawn(Key::Attachment(spec.id.clone()), None, async move {
            // The reconciler reports a failure, and tries again.
            _ = reply.send(task.attach(&mut record, &spec, secret).await);
            Finished::Attachment(spec.id.clone(), record, Ok(()))
        });
    }

    pub(crate) fn detach_unused(&mut self, node: &Reconciler) {
        let unused = self.records.attachments.values().filter(|it| node.is_clear_of(&it.volume));
        for attachment in Vec::from_iter(unused.cloned()) {
            let (key, task) =
                (Key::Attachment(attachment.volume.clone()), self.task(&attachment.volume.driver));
            if self.is_due(&key) {
                self.spawn(key, None, async move {
                    let result = task.detach(&attachment).await;
                    Finished::Attachment(
                        attachment.volume.clone(),
                        result.is_err().then_some(attachment),
                        result,
                    )
                });
            }
        }
    }

    pub(crate) fn detach_problems(&self) -> impl Iterator<Item = String> {
        self.failures.iter().filter_map(|(key, retry)| match key {
            Key::Attachment(volume) => {
                Some(format!("volume {volume} is still attached: {}", retry.failure))
            }
            Key::Claim(_) => None,
        })
    }
}
