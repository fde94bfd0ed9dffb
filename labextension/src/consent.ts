import { Dialog, showDialog } from '@jupyterlab/apputils';

import { IDaskCluster, IStatus } from './api';

const UNKNOWN = 'a script or a closed notebook';

export function liveFeeds(status: IStatus | null): string[] {
  return (status?.feeds ?? [])
    .filter(feed => ['preparing', 'streaming', 'queued'].includes(feed.state))
    .map(feed => feed.name);
}

/** In words, the work that `kernel` did not start. `only` limits it to one job. */
export function othersWork(
  cluster: IDaskCluster,
  status: IStatus,
  kernel: string,
  notebookOf: (kernel: string) => string | undefined,
  only = ''
): string[] {
  const all = status.jobs ?? [];
  const jobs = all
    .filter(job => (only ? job.id === only : !job.search))
    .map(job => ({
      ...job,
      kernel: (all.find(one => one.id === job.search) ?? job).kernel
    }))
    .filter(job => !kernel || job.kernel !== kernel)
    .map(job => {
      const notebook = notebookOf(job.kernel) ?? UNKNOWN;
      const what = job.name ? `the run "${job.name}"` : `a call of ${job.kind}`;
      return `${what}, started by ${notebook}`;
    });
  const alone = cluster.kernels.length === 1 && cluster.kernels[0] === kernel;
  const feeds = only || alone ? [] : liveFeeds(status);
  return [...jobs, ...feeds.map(name => `the feed "${name}"`)];
}

/** The same for prepared rows, which only a stop drops. */
export function othersRows(
  status: IStatus,
  kernel: string,
  notebookOf: (kernel: string) => string | undefined
): string[] {
  return Object.entries(status.prepared ?? {})
    .filter(([, owner]) => !kernel || owner.kernel !== kernel)
    .map(
      ([name, owner]) =>
        `the rows "${name}", prepared by ${notebookOf(owner.kernel) ?? UNKNOWN}`
    );
}

let asking = false;

/** Enter declines, so that a habit cannot end anything. */
export async function agrees(
  title: string,
  body: string,
  label: string
): Promise<boolean> {
  const buttons = [
    Dialog.cancelButton({ label: 'Leave it' }),
    Dialog.warnButton({ label })
  ];
  if (asking) {
    return false; // This is the second half of a double click.
  }
  asking = true;
  try {
    const answer = await showDialog({ title, body, buttons, defaultButton: 0 });
    return answer.button.accept;
  } finally {
    asking = false;
  }
}
