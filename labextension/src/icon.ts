import { LabIcon } from '@jupyterlab/ui-components';

/** Two ps nodes over three workers. The `jp-icon3` class lets each theme colour it. */
export const dtfIcon = new LabIcon({
  name: 'dtf-lab:icon',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24">
  <path class="jp-icon3" fill="none" stroke="#616161" stroke-width="1.4"
    d="M4 19 7.5 6 12 19 16.5 6 20 19"/>
  <g class="jp-icon3" fill="#616161">
    <rect x="4.5" y="2" width="6" height="6" rx="1"/>
    <rect x="13.5" y="2" width="6" height="6" rx="1"/>
    <circle cx="4" cy="19" r="3"/><circle cx="12" cy="19" r="3"/><circle cx="20" cy="19" r="3"/>
  </g>
</svg>`
});
