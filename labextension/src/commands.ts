import { JupyterFrontEnd } from '@jupyterlab/application';
import { WidgetTracker } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';

import { IDaskCluster } from './api';
import { agrees } from './consent';
import { DashboardTab } from './dashboard';
import { Model } from './model';

export enum Command {
  show = 'dtf:show-sidebar',
  startLocal = 'dtf:start-local',
  closeLocal = 'dtf:close-local',
  start = 'dtf:start',
  scale = 'dtf:scale',
  restart = 'dtf:restart',
  stop = 'dtf:stop',
  cancel = 'dtf:cancel',
  dashboard = 'dtf:open-dashboard',
  connect = 'dtf:insert-cell'
}

/** The cell is for the user to read and run. JSON's strings are valid in Python too. */
function connectingCell(cluster: IDaskCluster, model: Model): string {
  const jobs = model.jobs;
  const counts = jobs ? ` ps=${jobs.ps} worker=${jobs.worker}` : '';
  const tls = Object.entries(cluster.tls)
    .map(([name, file]) => `${name}=${JSON.stringify(file)}`)
    .join(', ');
  const security = tls && `, security=Security(${tls})`;
  return [
    `from distributed import Client${tls && ', Security'}`,
    '',
    `client = Client(${JSON.stringify(cluster.address)}${security})`,
    '%load_ext dtf_lab',
    model.active || model.uncollected.length
      ? '%dtf connect'
      : `%dtf start${counts}`
  ].join('\n');
}

export function addCommands(
  app: JupyterFrontEnd,
  model: Model,
  notebooks: INotebookTracker,
  tabs: WidgetTracker<DashboardTab>
): void {
  const add = (
    command: Command,
    label: string | (() => string),
    isEnabled: () => boolean,
    execute: () => unknown
  ) => app.commands.addCommand(command, { label, isEnabled, execute });
  const named = (label: string) => () =>
    model.steerable ? `${label} of ${model.nameOf()}` : label;
  const owned = () => model.clusters.some(cluster => cluster.owned);

  add(
    Command.show,
    'Show the TensorFlow Sidebar',
    () => true,
    () => app.shell.activateById('dtf-sidebar')
  );
  add(
    Command.startLocal,
    'Start a Local Dask Cluster',
    () => !owned() && !model.pending,
    () => model.startLocal()
  );
  add(
    Command.closeLocal,
    'Close the Local Dask Cluster',
    () => !!model.cluster?.owned && !model.pending,
    async () => {
      const { cluster, status, uncollected } = model;
      const running = (status?.jobs ?? []).map(job => job.name || job.kind);
      const unsaved = status?.unsaved ?? [];
      const body = [
        'Its data and its runs are lost, for every notebook that uses it.',
        running.length ? `Still running: ${running.join(', ')}.` : '',
        uncollected.length ? `Not yet collected: ${uncollected.join(', ')}.` : '',
        unsaved.length
          ? `The only copy of the tables of: ${unsaved.join(', ')}.`
          : ''
      ].join(' ');
      const agreed = await agrees('Close the local Dask cluster?', body, 'Close');
      return agreed && cluster && model.closeLocal(cluster, unsaved.length > 0);
    }
  );
  add(
    Command.scale,
    named('Scale the TensorFlow Cluster'),
    () => model.canScale,
    () => model.act('scale')
  );
  add(
    Command.start,
    'Start the TensorFlow Cluster',
    () => model.canStart,
    () => model.act('start')
  );
  add(
    Command.restart,
    named('Restart the TensorFlow Cluster'),
    () => model.steerable && model.active && !model.pending,
    () => model.act('restart')
  );
  add(
    Command.stop,
    named('Stop the TensorFlow Cluster'),
    () => model.steerable && model.active,
    () => model.act('stop')
  );
  add(
    Command.cancel,
    named('Cancel the TensorFlow Job'),
    () => model.canCancel,
    () => model.act('cancel')
  );
  add(
    Command.dashboard,
    'Open the TensorFlow Dashboard',
    () => true,
    async () => {
      let tab = tabs.find(() => true);
      if (!tab) {
        tab = new DashboardTab(model);
        app.shell.add(tab, 'main', { mode: 'split-right' });
        await tabs.add(tab);
      }
      app.shell.activateById(tab.id);
    }
  );
  add(
    Command.connect,
    'Insert a Cell That Connects to the TensorFlow Cluster',
    () => !!model.cluster && !!notebooks.currentWidget,
    () => {
      const panel = notebooks.currentWidget;
      if (panel && model.cluster) {
        const place = panel.content.activeCellIndex + 1;
        const source = connectingCell(model.cluster, model);
        panel.model?.sharedModel.insertCell(place, { cell_type: 'code', source });
        panel.content.activeCellIndex = place;
        app.shell.activateById(panel.id);
      }
    }
  );
}
